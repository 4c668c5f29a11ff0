"""Tells one data set from another of the same length, without loading any sample.

It looks at the tensors, arrays and lists in it that have an entry for each sample, or more.
"""

import os
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from abreast._utils.tensors import digest

PROBES = 64
_MOST_ELEMENTS = 4096
_DEPTH = 4
# What these hold depends on which samples this worker has loaded. Real data under such a name shows in the next batch.
_CHANGING = re.compile(r"cache|memo(?!ry)|seen|visit|hits|(?<![a-z])count(s|er|ers)?(?![a-z])", re.IGNORECASE)


def fingerprint(data: Any, probes: int = PROBES) -> str:
    return digest(list(_samples(data, len(data), _DEPTH, probes)))[:12]


def probe_indices(length: int, probes: int = PROBES) -> list[int]:
    return sorted({(length - 1) * probe // probes for probe in range(probes + 1)})


def vocabularies(data: Any) -> dict[str, str]:
    """Digests of the attributes that number names, such as `class_to_idx`. A set gives each process another order."""
    found = {}
    for name, part in _attributes(data, _DEPTH):
        if isinstance(part, dict):
            pairs = [pair for pair in islice(part.items(), _MOST_ELEMENTS) if set(map(type, pair)) == {str, int}]
            found[name] = digest(sorted(repr(excerpt(pair, 1)) for pair in pairs))
        elif isinstance(part, list | tuple):
            found[name] = digest([excerpt(item, 0) for item in part[:_MOST_ELEMENTS] if isinstance(item, str)])
    return found


def settings_digest(data: Any) -> str:
    return digest([value for _, value in settings(data)])


def settings(data: Any) -> list[tuple[str, int | float | str]]:
    """The numbers and text among its attributes, such as an offset, or a Hugging Face data set's own fingerprint."""
    return [(name, part) for name, part in _attributes(data, _DEPTH) if isinstance(part, int | float | str)]


def _attributes(data: Any, depth: int) -> Iterator[tuple[str, Any]]:
    """Those of the data sets that it wraps are included."""
    for name, part in islice(getattr(data, "__dict__", {}).items(), PROBES):
        if not _CHANGING.search(name):
            yield name, part
            for inner in part[:PROBES] if isinstance(data, ConcatDataset) and isinstance(part, list) else [part]:
                if depth and hasattr(type(inner), "__getitem__"):
                    yield from _attributes(inner, depth - 1)


def holds_its_samples(data: Any) -> bool:
    """Whether the samples lie in memory. If they do not, the fingerprint says nothing."""
    return any(True for _ in _samples(data, len(data), _DEPTH, 1))


def _samples(value: Any, length: int, depth: int, probes: int) -> Iterator[Any]:
    if isinstance(value, torch.Tensor | np.ndarray | list | tuple | range) and _length(value) >= max(length, 1):
        yield [excerpt(value[at], 2) for at in probe_indices(len(value), probes)]
    elif not depth:
        return
    elif isinstance(value, Subset):
        yield from _samples(value.indices, length, 0, probes)
        yield from _samples(value.dataset, _length(value.dataset), depth - 1, probes)
    elif isinstance(value, ConcatDataset):
        for part in value.datasets:
            yield from _samples(part, _length(part), depth - 1, probes)
    elif isinstance(value, list | tuple):
        for part in value[:PROBES]:
            if isinstance(part, torch.Tensor | np.ndarray):
                yield from _samples(part, length, depth - 1, probes)
    elif isinstance(value, dict) or hasattr(value, "__getitem__"):
        parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for name, part in islice(parts.items(), PROBES):
            if isinstance(name, str) and not _CHANGING.search(name):  # A dict by index is a cache too.
                yield from _samples(part, length, depth - 1, probes)


def _length(value: Any) -> int:
    try:
        return len(value)
    except TypeError:
        return 0


def excerpt(item: Any, depth: int) -> Any:
    """A bounded part of one entry. Of a path only the name counts, since data sets move."""
    if isinstance(item, torch.Tensor):
        dense = item.layout == torch.strided and not item.is_quantized
        return item.detach().flatten()[:: item.numel() // _MOST_ELEMENTS + 1] if dense else None
    if isinstance(item, np.ndarray):
        return item.flat[:: item.size // _MOST_ELEMENTS + 1]
    if isinstance(item, os.PathLike) or (isinstance(item, str) and os.sep in item and "\n" not in item):
        return os.path.basename(item)
    if isinstance(item, list | tuple | dict):
        parts = list(item.values() if isinstance(item, dict) else item[:PROBES])[:PROBES]
        return [excerpt(part, depth - 1) for part in parts] if depth else None
    return item[:_MOST_ELEMENTS] if isinstance(item, str | bytes) else item
