"""Finds what limits a job, and says which setting to change."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from abreast._utils import cores
from abreast.report.wording import duration, plural, size
from abreast.scale.measurement import COMMUNICATION, DATA, WAITING, Measurement
from abreast.scale.study import ScalingPoint, Study

_NOTABLE = 0.12  # A smaller share of a step is within the noise of most machines.
_USUALLY = 0.8
_GOOD_EFFICIENCY = 0.85


class Bottleneck(NamedTuple):  # The fields' names are keys of the JSON file.
    limit: str  # A name such as "data" or "slow-rank". docs/scale.md lists them all.
    share: float  # The share of a step that it costs.
    evidence: str
    remedy: str


def find_bottlenecks(study: Study) -> list[Bottleneck]:
    """Return the costliest first. Points with too few cores are searched only for a slow rank, since all wait there."""
    largest = ([point for point in study.points if not point.lacks] or study.points[:1])[-1]
    found = list(_of_point(study, largest))
    for point in study.points:
        if point is not largest and not any(bottleneck.limit == "slow-rank" for bottleneck in found):
            found += [bottleneck for bottleneck in _of_waiting(study, point) if bottleneck.limit == "slow-rank"]
    found = sorted(found, key=lambda bottleneck: -bottleneck.share) or [_of_compute(study, largest)]
    if crowded := next((point for point in study.points if point.lacks), None):
        count = (study.info.cores or cores.count()) if crowded.lacks == "cores" else study.info.devices
        evidence = f"From {plural(crowded.workers, 'worker')} on, they share a host's {count} {crowded.lacks}."
        found.append(Bottleneck("cores", 0, evidence, f"Start no more workers than there are {crowded.lacks}."))
    return [found[0]._replace(evidence=_slowdown(study) + found[0].evidence), *found[1:]]


def _slowdown(study: Study) -> str:
    """More workers that are slower than the fewest are the first thing to say."""
    base = study.points[0]
    slowest = min(study.points, key=lambda point: point.typical.samples_per_second)
    times = base.typical.samples_per_second / slowest.typical.samples_per_second
    return (
        f"{slowest.workers} workers are {times:.1f} times slower than {base.workers}. " if times > 1 + _NOTABLE else ""
    )


def _of_point(study: Study, point: ScalingPoint) -> Iterator[Bottleneck]:
    trial, info, on = point.typical, study.info, f"on {plural(point.workers, 'worker')}"
    shares = trial.shares
    if point.workers > 1 and not trial.mean_seconds("collective"):
        evidence = "The workers never communicate, so each trains a model of its own."
        yield Bottleneck("alone", 1, evidence, "Wrap the model in DistributedDataParallel, or use run.batches.")
    yield from _of_waiting(study, point)
    # This is the median rank's time, so that one rank's slow disk is reported as a slow rank.
    data = float(np.quantile(trial.ranks[:, DATA], 0.5, method="lower")) / trial.step_seconds
    if data > 2 * _NOTABLE:
        setting = "num_workers in the DataLoader" if info.is_stock else "loaders in run.batches"
        remedy = f"Raise {setting}, to load ahead in other processes, or prepare the samples once."
        yield Bottleneck("data", data, f"Loading data takes {data:.0%} of a step {on}.", remedy)
    if shares[COMMUNICATION] > _NOTABLE:
        evidence = f"Communication takes {shares[COMMUNICATION]:.0%} of a step {on}"
        gradients = f", for {size(info.gradient_bytes)} of gradients." if info.gradient_bytes else "."
        remedy = "Raise the batch size, so that more compute comes with each sum"
        if study.options.keep_gloo:
            remedy += ", or leave out --keep-gloo"
        elif study.options.hosts:
            compression = "a communication hook of DDP" if info.is_stock else _option(study, "compress=powersgd")
            remedy += f", or use {compression}"
        yield Bottleneck("communication", shares[COMMUNICATION], evidence + gradients, f"{remedy}.")
    optimizer = trial.mean_seconds("optimizer") / trial.step_seconds
    if optimizer > 2 * _NOTABLE and point.workers > 1 and not info.is_sharded:
        evidence = f"The optimizer takes {optimizer:.0%} of a step {on}, and every worker repeats all of it."
        sharding = "ZeroRedundancyOptimizer" if info.is_stock else _option(study, "shard_optimizer=True")
        yield Bottleneck("optimizer", optimizer, evidence, f"Use {sharding}, fused=True or a larger batch.")


def _of_waiting(study: Study, point: ScalingPoint) -> Iterator[Bottleneck]:
    trial, on = point.typical, f"on {plural(point.workers, 'worker')}"
    if point.workers == 1:
        return
    rank, busy = trial.slowest_rank, trial.busy
    others = np.delete(trial.ranks, rank, axis=0).mean(axis=0)
    lead = float(np.median(busy[:, rank] - np.median(np.delete(busy, rank, axis=1), axis=1)))
    share = lead / trial.step_seconds
    is_steady = all(((one.busy * one.slowdowns).argmax(axis=1) == rank).mean() >= _USUALLY for one in point.trials)
    least = _NOTABLE * (4 if point.lacks else 1.5)
    where = f", on {trial.info[rank].host}," if study.options.hosts else ""
    slowdown = float(trial.slowdowns[:, rank].max())
    if is_steady and 1 - 1 / slowdown > least:
        in_data = trial.ranks[rank, DATA] > trial.busy[:, rank].mean() / 2
        evidence = f"Rank {rank}{where} is slow: {on}, a micro-batch takes it {slowdown:.1f} times as long"
        evidence += f", as it {'loads' if in_data else 'computes'}. It is given fewer, so they wait less."
        yield Bottleneck("slow-rank", max(share, (1 - 1 / slowdown) / point.workers), evidence, _look_at(in_data))
    elif is_steady and share > least:
        samples, micro = trial.samples, study.info.micro
        if samples[rank] > min(samples) * (1 + share / 2):
            evidence = f"Rank {rank} has {samples[rank]:.0f} samples in a step {on}, and another {min(samples):.0f}."
            even = f"Set {_option(study, f'micro={max(1, math.ceil(trial.batch / point.workers))}')}, or another"
            remedy = f"{even} that makes a multiple of {point.workers} micro-batches."
            yield Bottleneck("uneven-shares", share, evidence, remedy if micro else "Give each rank equally many.")
            return
        in_data = trial.ranks[rank, DATA] - others[DATA] > lead / 2
        evidence = f"Rank {rank}{where} is slow: {on}, the others wait {duration(lead)} for it in a step ({share:.0%})"
        evidence += ", as it loads." if in_data else ", as it computes."
        yield Bottleneck("slow-rank", share, evidence, _look_at(in_data))
    elif (waiting := trial.shares[WAITING]) > 1.5 * _NOTABLE:
        evidence = f"Workers wait for each other for {waiting:.0%} of a step {on}, and no one rank is always last."
        remedy = "Raise the batch size or even out the samples' sizes, and keep other programs off the cores."
        yield Bottleneck("uneven-steps", waiting, evidence, remedy)


def _look_at(in_data: bool) -> str:
    cause = "its disk and its share of the data" if in_data else "code that only it runs, and what shares its core"
    return f"Look at {cause}."


def _of_compute(study: Study, point: ScalingPoint) -> Bottleneck:
    trial, base = point.typical, study.points[0].typical
    if trial is base:
        evidence = f"Compute takes most of a step on {plural(point.workers, 'worker')}."
        return Bottleneck("compute", 1, evidence, "To see how it scales, study larger counts on a host that has room.")
    efficiency = study.efficiency(trial.samples_per_second, point.workers)
    scales = f"It scales to {plural(point.workers, 'worker')} with an efficiency of {efficiency:.0%}"
    if efficiency >= _GOOD_EFFICIENCY:
        return Bottleneck("compute", 1, f"{scales}, and compute limits it.", "Add workers, if there is room for them.")
    growth = _seconds_a_sample(trial) / _seconds_a_sample(base) - 1
    evidence = f"{scales}. No one part is to blame; a sample's compute changes by {growth:+.0%}."
    if study.scaling == "strong":
        limit, remedy = "fixed-costs", "Raise the batch size, to outweigh a step's fixed costs."
    else:
        limit, remedy = "compute", "Workers contend for caches and memory: spread them over hosts."
    return Bottleneck(limit, 1 - efficiency, evidence, remedy)


def _seconds_a_sample(trial: Measurement) -> float:
    return float(trial.busy.mean(axis=0).sum()) / sum(trial.samples)


def _option(study: Study, argument: str) -> str:
    """Write an argument as a flag if a recipe was studied, and otherwise as in a script."""
    flag = "--" + argument.replace("_", "-").removesuffix("=True").replace("=", " ")
    return flag if study.options.is_recipe else argument.replace("=powersgd", '="powersgd" with exact=False')
