"""missed-data and different-data: whether the ranks together read one data set, and all of it."""

from collections.abc import Iterator, Sequence

import numpy as np

from abreast.check import rows
from abreast.check.findings import Checked, Finding, RuleResult, Unchecked
from abreast.check.history import Epoch
from abreast.check.observations import EpochsByRank, Observations, first_of
from abreast.check.records import joined
from abreast.report.wording import plural, some

_MOST_COVERED = 0.8
_MIN_COMPARED = 8


def check(observed: Observations) -> Iterator[RuleResult]:
    loaders = observed.training_loaders
    alone = observed.alone.history.by_line(training=True) if observed.alone else {}
    for loader in loaders:
        own = alone.get(first_of(loader)[0].start.site, [])
        yield from filter(None, (_stale_copies(loader) or _missed(loader, own), _different(observed, loader, own)))
    for kind, is_seen in (("missed-data", any(map(_covered, loaders))), ("different-data", bool(loaders))):
        reason = "no whole epoch was seen" if loaders else "no DataLoader feeds the training"
        yield Checked(kind, plural(len(loaders), "loader")) if is_seen else Unchecked(kind, reason)


def _covered(loader: EpochsByRank) -> list[int]:
    """Return the number of rows in each whole epoch of all ranks together. Repeats are another rule's business."""
    counts = []
    for epochs in zip(*loader.values(), strict=False):
        if all(epoch.is_whole and epoch.start.source for epoch in epochs):
            counts.append(sum(len(epoch.indices()) or sum(batch.size for batch in epoch.used) for epoch in epochs))
    return counts


def _missed(loader: EpochsByRank, alone: Sequence[Epoch]) -> Finding | None:
    """One worker shows how many rows are meant. Without it, a sampler that divides by rank should cover them all."""
    first, counts, meant = first_of(loader)[0], _covered(loader), _covered({0: alone})
    sampler = first.start.sampler
    is_divided = sampler is not None and "rank" in sampler.settings and not sampler.replaces
    expected = min(meant) if meant else (first.start.length or 0) * is_divided
    dropped = len(loader) * first.batches[0].size  # By drop_last.
    if not counts or max(counts) > min(_MOST_COVERED * expected, expected - dropped):
        return None
    whose = "One worker trains on" if meant else "The data set has"
    evidence = f"In a whole epoch, the ranks together train on {counts[0]:,} rows. {whose} {expected:,}."
    cause, fix = "The cause is not known.", ""
    if abs(counts[0] * len(loader) - expected) <= max(dropped, expected / 20):
        cause = "The data is split twice among the ranks, as by a DistributedSampler and then a library's own sharding."
        fix = "loader = DataLoader(dataset, batch_size, shuffle=True)  # split only once, here or elsewhere"
    site = (sampler and sampler.created_at) or first.start.loader
    return Finding("missed-data", "warning", list(loader), site, evidence, cause, fix, follows=("same-data",))


def _stale_copies(loader: EpochsByRank) -> Finding | None:
    if (start := next((epoch.start for epoch in first_of(loader) if epoch.start.unsent), None)) is None:
        return None
    evidence = f"The script changes the data set's {some(start.unsent, 3)} between epochs, but every epoch is loaded "
    evidence += "with the first value, so whatever the later ones would select is left out."
    cause = "With persistent_workers=True, the loader's processes keep their first copy of the data set."
    fix = "loader = DataLoader(dataset, persistent_workers=False)  # or keep the epoch in shared memory"
    return Finding("missed-data", "warning", list(loader), start.loader, evidence, cause, fix, follows=("same-order",))


def _different(observed: Observations, loader: EpochsByRank, alone: Sequence[Epoch]) -> Finding | None:
    """The single worker has rank 0's random seed but rank 1's hash seed, which shows what follows the second."""
    (first, own), (second, other), *_ = loader.items()
    start = own[0].start
    if start.length is None or start.length != other[0].start.length:
        return None
    to_first, to_second = _agreement(alone, own), _agreement(alone, other)
    if len(to_first) == len(to_second) and (by_hash := np.flatnonzero((to_first < 0.9) & (to_second > 0.98))).size:
        column, share = by_hash[0], 1 - to_first[by_hash[0]]
        cause = "It depends on the hashes of strings, as the order of a set does, and each interpreter has its own."
        site, fix = next(iter(observed.options.sets), start.loader), "names = sorted(set(names))"
    else:
        between, within = _agreement(own, other), _agreement(own[:1], own[1:])
        is_divided = rows.shared(own[0].indices(), other[0].indices()) < len(loader)
        if not is_divided or not len(between) or len(between) != len(within):
            return None
        fields = rows.fields_by_index(own[0])[1]
        # The samples are the same if a field that tells them apart agrees about as often as its augmentation allows.
        identifies = (between > 0.6 * within) & [len(np.unique(column)) > len(column) / 2 for column in fields.T]
        if not identifies.any() or not (differing := np.flatnonzero((between < 0.9) & (within == 1))).size:
            return None
        column, share = differing[0], 1 - between[differing[0]]
        cause = "Each rank prepares the same samples in its own way, as with labels numbered from its own rows or seed."
        site, fix = start.loader, "dist.broadcast_object_list(mapping := [mapping])  # make it on rank 0 only"
    evidence = (
        f"At {share:.0%} of the indices, field {column + 1} of a sample is not the same on ranks {first} and {second}."
    )
    return Finding("different-data", "error", list(loader), site, evidence, cause, fix)


def _agreement(one: Sequence[Epoch], other: Sequence[Epoch]) -> np.ndarray[tuple[int], np.dtype[np.float64]]:
    """Return for each field the share of the common indices at which it is equal. It is empty if there are too few."""
    tables = [[rows.fields_by_index(epoch) for epoch in epochs if epoch.start.source] for epochs in (one, other)]
    if not all(tables) or len({fields.shape[1] for side in tables for _, fields in side}) > 1:
        return np.empty(0)
    indices = [joined([at for at, _ in side]) for side in tables]
    _, *places = np.intersect1d(indices[0], indices[1], return_indices=True)
    first, second = (
        np.concatenate([fields for _, fields in side])[at] for side, at in zip(tables, places, strict=True)
    )
    return (first == second).mean(axis=0) if len(first) >= _MIN_COMPARED else np.empty(0)
