"""same-order: a shuffle that comes out the same in two epochs."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from abreast.check.epochs import Epoch, joined
from abreast.check.evidence import Evidence, Trace
from abreast.check.findings import Checked, Finding, Unchecked, Verdict
from abreast.check.judges.data import training_loaders
from abreast.check.records import EpochSet, Site
from abreast.report.wording import plural

KIND = "same-order"
_FEWEST_ROWS, _FEWEST_BATCHES = 6, 2
_FIX = "sampler.set_epoch(epoch)  # in every epoch, before the loop over the loader"


def judge(evidence: Evidence) -> Iterator[Verdict]:
    loaders = training_loaders(evidence)
    for groups in loaders:
        repeats = {rank: found for rank, epochs in groups.items() if (found := _repeats(epochs))}
        if repeats:
            rank, found = next(iter(repeats.items()))
            epochs = groups[rank]
            more = f" So do {plural(len(found) - 1, 'more pair')} of the {len(epochs)} seen." if found[1:] else ""
            words = f"Epochs {found[0]} and {found[0] + 1} have the same shuffled order on rank {rank}.{more}"
            site, cause = _cause(evidence.ranks[rank], epochs, is_always=len(found) == len(epochs) - 1)
            yield Finding(KIND, "error", list(repeats), site, words, cause, _FIX)
    if most := max((len(epochs) for groups in loaders for epochs in groups.values() if len(epochs) > 1), default=0):
        yield Checked(KIND, f"{most} epochs")
    else:
        yield Unchecked(KIND, "no second epoch was seen" if loaders else "no DataLoader feeds the training")


def _repeats(epochs: Sequence[Epoch]) -> list[int]:
    return [number for number, pair in enumerate(pairwise(epochs), 1) if _is_repeated_shuffle(*pair)]


def _is_repeated_shuffle(one: Epoch, other: Epoch) -> bool:
    if one.opened.sampler is None:
        pairs = [
            (a.digest, b.digest) for a, b in zip(one.batches, other.batches, strict=False) if a.digest and b.digest
        ]
        return one.opened.reshuffles and len(set(pairs)) >= _FEWEST_BATCHES and all(a == b for a, b in pairs)
    first, second = (joined([b.drawn for b in epoch.batches if b.drawn is not None]) for epoch in (one, other))
    count = min(len(first), len(second))
    if not one.opened.sampler.shuffles or count < _FEWEST_ROWS or (one.opened.batches == 1 and one.is_whole):
        return False
    return bool((first[:count] == second[:count]).all() and (np.diff(first[:count]) < 0).mean() > 0.2)


def _cause(trace: Trace, epochs: Sequence[Epoch], *, is_always: bool) -> tuple[Site, str]:
    opened = epochs[0].opened
    calls = trace.all(EpochSet)
    if opened.sampler is None or not (opened.sampler.made or "epoch" in opened.sampler.facts):
        return opened.site, "The shuffle starts from the same seed in each epoch."
    if not calls and is_always:
        return opened.site, "The call of set_epoch is missing."
    if is_always and len(values := {call.epoch for call in calls}) == 1 and (len(calls) > 1 or values != {"0"}):
        return calls[0].site, f"set_epoch is given a constant, {calls[0].epoch}."
    if is_always and len(epochs) > 2:
        return opened.site, "A call of set_epoch on this loader's sampler is missing in the loop over the epochs."
    return calls[0].site if calls else opened.site, "set_epoch comes too late: after the epoch's order has been drawn."
