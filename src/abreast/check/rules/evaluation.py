"""eval-leak, padded-eval and partial-eval: evaluating rows that another rank trains on, some twice, or only a part."""

import re
from collections.abc import Iterator, Sequence
from itertools import permutations

import numpy as np

from abreast.check import rows, source
from abreast.check.findings import Checked, Finding, RuleResult, Unchecked
from abreast.check.history import Epoch
from abreast.check.observations import Observations, first_of
from abreast.check.records import Ids, Site, joined
from abreast.check.rules.data import OWN_SPLITS
from abreast.report.wording import plural

_MIN_LEAKED = 3
_DRAWS_A_SPLIT = r"(random_split|train_test_split|randperm|permutation|shuffle|\.sample)\("
_CUTS_TO_LENGTH = r"\[\s*:\s*len\("
_FIX = "random_split(data, lengths, torch.Generator().manual_seed(0))  # one seed for all ranks"


def check(observed: Observations) -> Iterator[RuleResult]:
    evaluations = {rank: log.history.by_line(training=False) for rank, log in observed.trainers.items()}
    by_inputs = any(log.history.evaluated and log.history.trained for log in observed.trainers.values())
    by_loaders = any(evaluations.values()) and observed.training_loaders
    if leak := _leak_in_loaders(observed, evaluations) or _leak_in_inputs(observed):
        yield leak
    if by_loaders or by_inputs:
        yield Checked("eval-leak", "the rows from the loaders" if by_loaders else "the model's inputs")
    else:
        yield Unchecked("eval-leak", "no evaluation was seen")

    lines = [site for site in first_of(evaluations) if all(site in own for own in evaluations.values())]
    passes = [zip(*(_distinct(own[site]) for own in evaluations.values()), strict=False) for site in lines]
    whole = [epochs for at_line in passes for epochs in at_line if all(epoch.is_whole for epoch in epochs)]
    yield from _partial(observed, [{rank: own[site] for rank, own in evaluations.items()} for site in lines])
    yield from filter(None, (_padding(list(evaluations), epochs) for epochs in whole))
    if whole:
        yield Checked("padded-eval", plural(len(whole), "evaluation"))
    else:
        yield Unchecked("padded-eval", "no evaluation over a DataLoader on every rank was seen to its end")


def _partial(observed: Observations, loaders: list[dict[int, list[Epoch]]]) -> Iterator[RuleResult]:
    """Look for rows that the ranks divide and score, with no collective and no file of their own afterwards."""
    histories = [log.history for log in observed.trainers.values()]
    unshared: dict[Site, list[Ids]] = {}
    for loader in loaders:
        firsts = [own[0] for own in loader.values()]
        # The job may have been stopped before it came to reduce.
        has_gone_on = observed.ending.how == "finished" or all(own[1:] for own in loader.values())
        is_scored = firsts[0].scored_at and not source.discards_its_result(firsts[0].scored_at)
        if has_gone_on and is_scored and not any(epoch.shared for own in loader.values() for epoch in own):
            by_index = rows.comparable(firsts[:1], firsts[1:], draws=observed.loads_at_random)[2]
            if by_index or not observed.loads_at_random:
                unshared[firsts[0].start.site] = [rows.of([epoch], by_index=by_index) for epoch in firsts]
    for site in histories[0].slices if observed.ending.how == "finished" else ():
        trained = joined([part for parts in histories[0].trained.values() for part in parts])
        parts = [np.unique(joined(history.slices.get(site, []))) for history in histories]
        if not (
            any(site in history.shared_slices for history in histories)
            or rows.shared(parts[0], trained)
            or source.discards_its_result(site)
        ):
            unshared[site] = parts
    for site, parts in unshared.items():
        if min(map(len, parts)) > 1 and rows.shared(parts[0], parts[1]) < len(parts[0]) / 4:
            evidence = (
                f"Each rank evaluates other rows, {len(parts[0]):,} of them on rank 0, and no result is exchanged."
            )
            cause = "The evaluation is divided among the ranks but never reduced, so a metric covers one rank's share."
            fix = "dist.all_reduce(total)  # the sums and their counts, before dividing"
            yield Finding(
                "partial-eval", "warning", list(observed.trainers), site, evidence, cause, fix, ("eval-leak",)
            )
    is_seen = loaders or any(history.evaluated for history in histories)
    yield (
        Checked("partial-eval", "what follows each evaluation")
        if is_seen
        else Unchecked("partial-eval", "no rank was seen to evaluate")
    )


def _distinct(epochs: Sequence[Epoch]) -> list[Epoch]:
    """Return the first pass over each data set, since one function may evaluate several."""
    firsts: dict[tuple[str, str], Epoch] = {}
    for epoch in epochs:
        firsts.setdefault((epoch.start.source, epoch.start.subset), epoch)
    return [epoch for epoch in firsts.values() if epoch.start.source]


def _leak_in_loaders(observed: Observations, evaluations: dict[int, dict[Site, list[Epoch]]]) -> Finding | None:
    draws = observed.loads_at_random
    for training in observed.training_loaders:
        # A later fold trains on what an earlier one has evaluated.
        fold = {rank: [e for e in own if e.start.subset == own[0].start.subset] for rank, own in training.items()}
        for tester, trainer in permutations(training, 2):
            for epoch in [epoch for epochs in evaluations[tester].values() for epoch in _distinct(epochs)]:
                tested, _, by_index = rows.comparable([epoch], fold[trainer], draws=draws)
                trained = {rank: rows.of(epochs, by_index=by_index) for rank, epochs in fold.items()}
                if finding := _leak(tester, trainer, tested, trained, epoch.start.subset_site, epoch.start.loader):
                    return finding
    return None


def _leak_in_inputs(observed: Observations) -> Finding | None:
    trained = {}
    for rank, log in observed.trainers.items():
        trained[rank] = joined([part for parts in log.history.trained.values() for part in parts])
    for tester, trainer in permutations(trained, 2):
        for (site, _), parts in observed.trainers[tester].history.evaluated.items():
            if finding := _leak(tester, trainer, joined(parts), trained, None, site):
                return finding
    return None


def _leak(tester: int, trainer: int, tested: Ids, trained: dict[int, Ids], split: Site, near: Site) -> Finding | None:
    """It is no leak if the tester evaluates training data on purpose: its own rows, or only other ranks' shards."""
    leaked, distinct = rows.shared(tested, trained[trainer]), len(np.unique(tested))
    if leaked < _MIN_LEAKED or rows.shared(tested, trained[tester]) > leaked / 20 or leaked < min(8, distinct / 10):
        return None
    are_shards = rows.shared(trained[tester], trained[trainer]) < len(trained)
    if are_shards and rows.shared(tested, joined(list(trained.values()))) > 0.95 * distinct:
        return None
    drawn = [line for line in source.lines_like(near, _DRAWS_A_SPLIT) if near and line < near]
    is_drawn_at_split = split and re.search(_DRAWS_A_SPLIT, source.statement_at(split))
    site = drawn[0] if drawn and not is_drawn_at_split else split or near
    evidence = f"Of {distinct:,} rows that rank {tester} holds out and evaluates, rank {trainer} trains on {leaked:,}."
    return Finding("eval-leak", "error", sorted([tester, trainer]), site, evidence, OWN_SPLITS, _FIX)


def _padding(ranks: list[int], epochs: Sequence[Epoch]) -> Finding | None:
    start, shared = epochs[0].start, epochs[0].shared
    if shared and (shared.drops_padding or source.mentions(start.site, _CUTS_TO_LENGTH)):
        return None
    drawn = joined([epoch.indices() for epoch in epochs])
    extra = rows.repeats(drawn)
    is_one_set = len({(epoch.start.source, epoch.start.subset) for epoch in epochs}) == 1
    if not is_one_set or len(drawn) - extra != start.length or not 0 < extra < len(drawn) - len(epochs[0].indices()):
        return None
    evidence = f"The ranks evaluate {len(drawn):,} rows of a set of {start.length:,}: {plural(extra, 'row')} twice."
    cause = "The sampler pads the set to divide it evenly, which skews the metric unless those results are dropped."
    fix = "loader = DataLoader(Subset(data, range(rank, len(data), world)), batch_size)"
    site = (start.sampler and start.sampler.created_at) or start.loader
    return Finding("padded-eval", "note", ranks, site, evidence, cause, fix)
