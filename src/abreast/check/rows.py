"""Finds the rows that two ranks have in common: by index if they read one data set, and otherwise by content."""

from collections.abc import Sequence

import numpy as np

from abreast.check.history import Epoch
from abreast.check.records import Ids, joined

_MIN_COMPARED = 4


def of(epochs: Sequence[Epoch], *, by_index: bool) -> Ids:
    return joined([epoch.indices() if by_index else epoch.contents() for epoch in epochs])


def comparable(one: Sequence[Epoch], other: Sequence[Epoch], *, draws: bool) -> tuple[Ids, Ids, bool]:
    """Return each side's rows, and whether they are indices. `draws` says that loading is random."""
    by_index = _is_one_data_set(one[0], other[0], draws=draws)
    return of(one, by_index=by_index), of(other, by_index=by_index), by_index


def _is_one_data_set(one: Epoch, other: Epoch, *, draws: bool) -> bool:
    """Compare the rows at equal indices too, since shards in separate files can look alike in all else."""
    if one.start.source != other.start.source or not len(one.indices()) or not len(other.indices()):
        return False
    (first_indices, first), (second_indices, second) = fields_by_index(one), fields_by_index(other)
    _, here, there = np.intersect1d(first_indices, second_indices, return_indices=True)
    if len(here) < _MIN_COMPARED or first.shape[1] != second.shape[1]:
        return one.start.holds_samples
    agrees = (first[here] == second[there]).mean(axis=0) > 0.9
    is_padded = len({batch.shapes for epoch in (one, other) for batch in epoch.batches}) > 1
    if not draws and not is_padded:
        return bool(agrees.all())
    varies = (first[here] != first[here[0]]).any(axis=0)
    return one.start.holds_samples or bool((agrees & varies).any())


def fields_by_index(epoch: Epoch) -> tuple[Ids, Ids]:
    known = [(b.indices, b.fields) for b in epoch.batches if b.indices is not None and b.fields is not None]
    known = [(at, fields) for at, fields in known if fields.shape == (len(at), known[0][1].shape[1])]
    if not known:
        return np.empty(0, np.int64), np.empty((0, 0), np.int64)
    return np.concatenate([at for at, _ in known]), np.concatenate([fields for _, fields in known])


def shared(one: Ids, other: Ids) -> int:
    return len(np.intersect1d(one, other))


def repeats(rows: Ids) -> int:
    return len(rows) - len(np.unique(rows))


def first_epoch(rows: Ids) -> Ids:
    """Return the rows before the first one that comes again, for a stream whose epochs are not marked."""
    _, firsts = np.unique(rows, return_index=True)
    in_place = np.sort(firsts) == np.arange(len(firsts))
    return rows[: int(in_place.sum())]
