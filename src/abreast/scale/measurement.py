"""Turns the ranks' timelines of one trial into its figures."""

from statistics import fmean

import numpy as np

from abreast.scale.timeline import Interval, TimedStep, Timeline

PARTS = ("data", "compute", "communication", "waiting")
DATA, COMPUTE, COMMUNICATION, WAITING = range(4)


class Measurement:
    def __init__(self, timelines: list[Timeline], warmup: int) -> None:
        """If a script is too short for its warm-up, the first half of its steps is the warm-up."""
        length = min(len(timeline.steps) for timeline in timelines)
        first = warmup if warmup < length else length // 2
        self.workers = len(timelines)
        self.info = [timeline.info for timeline in timelines]
        self.steps = [[timeline.steps[number] for timeline in timelines] for number in range(first, length)]

        seconds = np.array([_parts(ranks) for ranks in self.steps])  # Its axes are step, rank and part.
        self.ranks = seconds.mean(axis=0)  # Each rank's seconds in each part of a mean step.
        self.step_seconds = float(self.ranks.sum(axis=1).max())
        self.shares = [float(share) for share in self.ranks.sum(axis=0) / self.ranks.sum()]
        self.busy = seconds[:, :, DATA] + seconds[:, :, COMPUTE]
        # A slow rank that is given fewer micro-batches is no busier than the others.
        self.slowdowns = np.array([[step.slowdown for step in ranks] for ranks in self.steps])
        work = (self.busy * self.slowdowns).sum(axis=0)
        self.slowest_rank = int(work.argmax())
        others = np.median(np.delete(work, self.slowest_rank)) if len(work) > 1 else work[0]
        self.slowest_lead = float((work.max() - others) / (work.max() or 1))  # As a share of its own time.

        self.batch = max(sum(step.samples for step in ranks) for ranks in self.steps)  # An epoch's last may be smaller.
        self.counts_samples = self.batch > 0
        counted = [fmean(step.samples for step in own) for own in zip(*self.steps, strict=True)]
        self.samples = counted if self.counts_samples else [1.0] * self.workers  # Otherwise, a batch counts as one.
        self.samples_per_second = sum(self.samples) / self.step_seconds

    def mean_seconds(self, kind: str, *, last_only: bool = False) -> float:
        """Return the mean time that a step spends in spans of that kind, or in the last such span."""
        durations = [step.durations(kind) for ranks in self.steps for step in ranks]
        return fmean(sum(own[-1:] if last_only else own) for own in durations)


def _parts(ranks: list[TimedStep]) -> list[list[float]]:
    parts = []
    for step, spans in zip(ranks, split_collectives(ranks), strict=True):
        split = TimedStep(step.began, spans=spans)
        data, communication, waiting = (sum(split.durations(part)) for part in ("data", "communication", "waiting"))
        parts.append([data, max(0.0, step.ended - step.began - data - communication - waiting), communication, waiting])
    return parts


def split_collectives(ranks: list[TimedStep]) -> list[list[Interval]]:
    """Return each rank's spans in one step, with every collective cut into waiting and communication.

    The last rank to come waits for nobody, so its time is the cost of the collective itself.
    """
    durations = [step.durations("collective") for step in ranks]
    if len(set(map(len, durations))) == 1:
        costs = [list(map(min, zip(*durations, strict=True)))] * len(ranks)
    else:  # They cannot be paired, so only their totals are compared.
        least = min(map(sum, durations))
        costs = [[seconds * least / (sum(own) or 1) for seconds in own] for own in durations]
    by_rank = []
    for step, own in zip(ranks, costs, strict=True):
        spans = [(kind, began, ended) for kind, began, ended in step.spans if kind != "collective"]
        collectives = [(began, ended) for kind, began, ended in step.spans if kind == "collective"]
        for (began, ended), cost in zip(collectives, own, strict=True):
            spans += [("waiting", began, max(began, ended - cost)), ("communication", ended - cost, ended)]
        by_rank.append(spans)
    return by_rank
