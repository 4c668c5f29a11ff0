"""Checksums of weights and micro-batches that are cheap enough for every step, since they read only so many bytes."""

import ctypes
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from abreast._utils.tensors import host_bytes
from abreast.plan import MicroBatch

_MOST_BYTES = 128 << 10
_FEWEST_BYTES_OF_A_TENSOR = 64
_ROW_BYTES = 1024


def checksum(content: bytes | memoryview, start: int = 0) -> int:
    """Of more than `_MOST_BYTES`, it takes evenly spaced rows. Adding them up first is far faster than CRC-32 alone."""
    rows = len(content) // _ROW_BYTES
    if rows < 8:
        return zlib.crc32(content, start)
    table = np.ndarray((rows, _ROW_BYTES // 8), "<u8", content)[:: -(-rows * _ROW_BYTES // _MOST_BYTES)]
    return zlib.crc32(content[rows * _ROW_BYTES :], zlib.crc32(np.add.reduce(table).data, start))


def data_checksum(micro_batches: Iterable[MicroBatch]) -> int:
    """A sum, to which the other workers' can be added in any order. Tensors on a device are left out."""
    total = 0
    for micro in micro_batches:
        start = micro.number if micro.indices is None else zlib.crc32(micro.indices.tobytes(), micro.number)
        total += _absorb(micro.data, start)
    return total & 0xFFFFFFFF


def _absorb(value: Any, start: int) -> int:
    if isinstance(value, torch.Tensor):
        if not value.is_cpu or not _is_plain(value):
            return start
        dense = value if _is_dense(value) else value.contiguous()
        return checksum(_memory(dense, dense.nbytes), start)
    if isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            start = _absorb(item, start)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return checksum(value.tobytes(), start)
    elif isinstance(value, str):
        return checksum(value.encode(errors="replace"), start)
    return start


class WeightSampler:
    """Takes all bytes of a small model, and the first bytes of each tensor of a large one."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._places: list[tuple[int, int]] = []
        self._views: list[torch.Tensor] = []

    def take(self, tensors: Iterable[torch.Tensor]) -> bytes | torch.Tensor:
        """Returns a copy of those bytes, which stays on the device."""
        usable = [one for one in tensors if one.device == self._device and _is_plain(one) and _is_dense(one)]
        sizes = [tensor.nbytes for tensor in usable]
        if sum(sizes) > _MOST_BYTES:
            share = max(1, _MOST_BYTES // _FEWEST_BYTES_OF_A_TENSOR // len(sizes)) * _FEWEST_BYTES_OF_A_TENSOR
            sizes = [min(size, share) for size in sizes]
        if not usable or usable[0].is_cpu:
            return b"".join(map(_memory, usable, sizes))
        places = list(zip(map(torch.Tensor.data_ptr, usable), sizes, strict=True))
        if places != self._places:  # Making the views anew would take a millisecond in each step.
            self._places, self._views = places, list(map(_first_bytes, usable, sizes))
        return torch.cat(self._views)


def sample_checksum(sample: bytes | torch.Tensor) -> int:
    """It waits if the sample is on a device."""
    return checksum(sample if isinstance(sample, bytes) else host_bytes(sample).data)


def _is_plain(tensor: torch.Tensor) -> bool:
    is_strided = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj()) and tensor.data_ptr() != 0


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill one stretch of memory, in any order."""
    if tensor.is_contiguous():
        return True
    return tensor.numel() == 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _memory(tensor: torch.Tensor, nbytes: int) -> memoryview:
    """It is valid only while the tensor lives. A view made by torch would take several times as long."""
    return memoryview(_ANY_MEMORY.from_address(tensor.data_ptr()))[:nbytes]


_ANY_MEMORY = ctypes.c_char * (1 << 48)  # ctypes would keep a type for each length.


def _first_bytes(tensor: torch.Tensor, nbytes: int) -> torch.Tensor:
    return tensor.detach().as_strided((nbytes // tensor.itemsize,), (1,)).view(torch.uint8)
