"""Small summaries of tensors: sketches, which show how far apart two are, and digests, which tell them apart."""

import functools
import zlib
from collections.abc import Iterator, Mapping
from hashlib import sha1
from itertools import islice
from typing import Any

import numpy as np
import torch

from abreast._utils.tensors import host_bytes
from abreast.check.records import Ids

_PROJECTIONS = 8
_FOLD = 1021  # It is prime, so that it shares no factor with a layer's shape.
_MAX_ROW_ELEMENTS = 4096
_MAX_FIELDS = 6


def is_plain(tensor: object) -> bool:
    """Return whether a tensor has its own values in memory. A sharded parameter's may have been freed."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    assert isinstance(tensor, torch.Tensor)
    try:
        return tensor.untyped_storage().data_ptr() != 0 and not (tensor.is_quantized or tensor.is_nested)
    except RuntimeError:  # It has no storage, as under vmap.
        return tensor.is_sparse


def sketch(tensor: torch.Tensor) -> tuple[float, ...]:
    """Return random projections, which are linear in the tensor and have about its norm. It makes few torch calls."""
    with torch._C._DisableAutocast():
        flat = tensor.detach() if tensor.requires_grad else tensor
        if flat.dtype not in (torch.float32, torch.float64) or flat.layout is not torch.strided:
            flat = torch.view_as_real(flat.to_dense()) if flat.is_complex() else flat.to_dense()
            flat = flat if flat.dtype is torch.float64 else flat.float()
        flat, kind = flat.flatten(), (flat.dtype, flat.device)
        if (length := flat.numel()) > 4 * _FOLD:
            body, rest = flat.split_with_sizes((length - length % _FOLD, length % _FOLD))
            flat = torch.cat([body.view(-1, _FOLD).mv(_directions(_FOLD, 1, *kind)), rest])
        return tuple(_directions(flat.numel(), _PROJECTIONS, *kind).mv(flat).tolist())


@functools.lru_cache(4096)
def _directions(length: int, count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return _normals(1 << length.bit_length(), count, dtype, device)[:, :length].squeeze(0)


@functools.cache
def _normals(length: int, count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    normals = np.random.default_rng(count).standard_normal((count, length)) / count**0.5
    with torch.inference_mode(False):
        return torch.from_numpy(normals).to(device, dtype)


def digest_bytes(data: Any) -> int:
    """Return a digest of 63 bits."""
    return int.from_bytes(sha1(data, usedforsecurity=False).digest()[:8]) >> 1


def parts_of(batch: Any) -> list[Any]:
    """Return the first few tensors, and lists of text or numbers, in a batch of any structure."""
    return list(islice(_parts(batch, 4), _MAX_FIELDS))


def _parts(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        if is_plain(value) and not value.is_sparse:
            yield value
    elif isinstance(value, np.ndarray):
        if value.dtype.kind in "biuf":
            yield torch.from_numpy(value.copy())
    elif isinstance(value, list | tuple) and value and isinstance(value[0], str | bytes | int | float):
        yield value
    elif depth and not isinstance(value, type | torch.nn.Module):
        inner = value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", {})
        for part in islice(inner.values() if isinstance(inner, Mapping) else inner, 64):
            yield from _parts(part, depth - 1)


def rows_in(part: Any) -> int:
    return len(part) if getattr(part, "ndim", 1) else 0


def row_digests(part: Any) -> Ids:
    """Return a digest for each row. Of a long row, only evenly spaced elements are read."""
    if not isinstance(part, torch.Tensor):
        return np.array([digest_bytes(ascii(row).encode()) for row in part], np.int64)
    rows = _sampled(part)
    words = rows if rows.shape[1] % 4 else rows.view(np.uint32)
    return np.asarray((words @ _multipliers(words.shape[1])) >> np.uint64(1), np.int64)


@functools.lru_cache(256)
def _multipliers(count: int) -> np.ndarray[Any, np.dtype[np.uint64]]:
    """Multiplying by random numbers hashes all rows in one call."""
    return np.random.default_rng(count).integers(1 << 64, size=count, dtype=np.uint64)


def whole_digest(parts: list[Any], known: Mapping[int, Ids]) -> int:
    """`known` has the rows' digests of some parts, by their ids."""
    sums = [zlib.crc32((known[id(part)] if id(part) in known else row_digests(part)).data) for part in parts]
    return digest_bytes(repr(sums).encode())


def _sampled(tensor: torch.Tensor) -> np.ndarray[Any, np.dtype[np.uint8]]:
    count = max(1, rows_in(tensor))
    if (stride := (tensor.numel() // count // _MAX_ROW_ELEMENTS) | 1) > 1:
        tensor = tensor.detach().reshape(count, -1)[:, ::stride]
    return host_bytes(tensor).reshape(count, -1)
