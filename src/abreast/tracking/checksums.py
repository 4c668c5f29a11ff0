"""Checksums of weights and micro-batches that are cheap enough for every step, since they read only so many bytes."""

import ctypes
import sys
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch import nn

from abreast._utils.model_index import ModelIndex
from abreast.plan import MicroBatch

_WEIGHT_BYTES = 32 << 10
_FEWEST_BYTES_OF_A_TENSOR = 64
_WORDS_OF_A_TENSOR = 256

_PLAIN = (torch.Tensor, nn.Parameter)
_ALL_MEMORY = memoryview((ctypes.c_char * sys.maxsize).from_address(0)).cast("B")
_ADDRESS, _NBYTES = torch.Tensor.data_ptr, attrgetter("nbytes")


def data_checksum(micro_batches: Iterable[MicroBatch]) -> int:
    """A sum, to which the other workers' can be added in any order. Tensors on a device are left out."""
    total = 0
    for micro in micro_batches:
        total += _absorb(
            micro.data, micro.number if micro.indices is None else crc32(micro.indices.tobytes(), micro.number)
        )
    return total & 0xFFFFFFFF


def _absorb(value: Any, start: int) -> int:
    if type(value) is torch.Tensor:
        if not value.is_cpu or value.layout is not torch.strided or value.is_nested:
            return start
        dense = value if _is_dense(value) else value.contiguous()
        return _spaced_checksum(_memory(dense, dense.nbytes), start)
    if isinstance(value, (list, tuple)):
        for item in value:
            start = _absorb(item, start)
    elif isinstance(value, Mapping):
        return _absorb(list(value.values()), start)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return _spaced_checksum(memoryview(value.tobytes()), start)
    elif isinstance(value, str):
        return crc32(value.encode(errors="replace"), start)
    return start


def _spaced_checksum(content: memoryview, start: int) -> int:
    """Of much content, it takes evenly spaced words. The stride is odd, so that it does not stay in one column."""
    words = len(content) // 8
    if words <= 8 * _WORDS_OF_A_TENSOR:
        return crc32(content, start)
    return crc32(content[: 8 * words].cast("Q")[:: words // _WORDS_OF_A_TENSOR | 1].tobytes(), start)


class WeightSampler:
    """Takes all bytes of a small model, and the first bytes of each tensor of a large one."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._model: ModelIndex | None = None
        self._plain: list[torch.Tensor] = []
        self._places: tuple[list[int], list[int]] = [], []
        self._pieces: list[Any] = []

    def take(self, model: ModelIndex) -> int | torch.Tensor:
        """Returns their checksum. On a device, it returns a copy of the bytes there, for `crc32`."""
        if model is not self._model:  # A buffer that is replaced makes a new index too.
            self._model, self._places, self._pieces = model, ([], []), []
            self._plain = list(filter(_has_own_memory, model.tensors(persistent_only=True).values()))
        places = list(map(_ADDRESS, self._plain)), list(map(_NBYTES, self._plain))
        if places != self._places:  # Finding the pieces anew would take most of the time.
            self._places, self._pieces = places, self._find_pieces()
        if self._pieces and isinstance(self._pieces[0], torch.Tensor):
            return torch.cat(self._pieces)
        checksum = 0
        for piece in self._pieces:
            checksum = crc32(piece, checksum)
        return checksum

    def _find_pieces(self) -> list[Any]:
        usable = [one for one in self._plain if one.device == self._device and one.data_ptr() and _is_dense(one)]
        sizes = [tensor.nbytes for tensor in usable]
        if sum(sizes) > _WEIGHT_BYTES:
            share = max(1, _WEIGHT_BYTES // _FEWEST_BYTES_OF_A_TENSOR // len(sizes)) * _FEWEST_BYTES_OF_A_TENSOR
            sizes = [min(size, share) for size in sizes]
        return list(map(_memory if self._device.type == "cpu" else _first_bytes, usable, sizes))


def _has_own_memory(tensor: torch.Tensor) -> bool:
    is_strided = type(tensor) in _PLAIN and tensor.layout is torch.strided
    return is_strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj())


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill one stretch of memory, in any order."""
    if tensor.is_contiguous():
        return True
    sizes_and_strides = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() == 1 + sum((size - 1) * stride for size, stride in sizes_and_strides)


def _memory(tensor: torch.Tensor, nbytes: int) -> memoryview:
    """It is valid only while the tensor stays where it is. A view by torch would be slower, and look like an alias."""
    address = tensor.data_ptr()
    return _ALL_MEMORY[address : address + nbytes if address else 0]


def _first_bytes(tensor: torch.Tensor, nbytes: int) -> torch.Tensor:
    return tensor.detach().as_strided((nbytes // tensor.itemsize,), (1,)).view(torch.uint8)
