"""All that differs between kinds of device: which one a worker takes, its generators, its precision."""

import os
import random
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, cast

import numpy as np
import torch

from abreast.errors import UsageError

CPU = torch.device("cpu")
PRECISIONS = ("float32", "bfloat16", "float16")
_NO_DETERMINISTIC_KERNEL = re.compile(r"(.*?) does not have a deterministic implementation")


def choose_device(wanted: str | torch.device, local_rank: int) -> torch.device:
    """Workers on one host take its accelerators in turn, unless `wanted` has an index."""
    if wanted == "auto":
        wanted = os.environ.get("ABREAST_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(wanted)
        module = torch.get_device_module(device)
    except (RuntimeError, TypeError):
        raise UsageError(f"There is no device {wanted!r}. Pass 'auto', 'cpu' or 'cuda'.") from None
    if device.type == "cpu":
        return CPU
    count = module.device_count() if module.is_available() else 0
    if count <= (device.index or 0):
        raise UsageError(
            f"The device {device} was asked for, but torch finds {count} of that kind. Pass 'auto' or 'cpu'."
        )
    device = torch.device(device.type, local_rank % count if device.index is None else device.index)
    if hasattr(module, "set_device"):
        module.set_device(device)
    return device


def runs_ahead(device: torch.device) -> bool:
    """Whether the host only queues its work, so that reading a value from it means waiting."""
    return device.type != "cpu"


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


class Readback:
    """A number on its way to the host. Asking for it waits only for the work that was queued before it."""

    def __init__(self, number: torch.Tensor) -> None:
        self._copy = number.detach().to(CPU, non_blocking=True, copy=True)
        self._arrival = None if number.is_cpu else torch.Event(number.device)
        if self._arrival is not None:
            self._arrival.record()

    def __float__(self) -> float:
        if self._arrival is not None:
            self._arrival.synchronize()
        return float(self._copy)


@contextmanager
def pinned(memory: torch.Tensor, device: torch.device) -> Iterator[None]:
    """Memory that exists already. Where it cannot be pinned, copies are merely slower."""
    runtime = torch.cuda.cudart() if device.type == "cuda" and memory.nbytes else None
    if runtime is not None and int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
        with suppress(RuntimeError):  # The next kernel would be blamed for that failure.
            torch.ones(1, device=device)
        runtime = None
    try:
        yield
    finally:
        if runtime is not None:
            runtime.cudaHostUnregister(memory.data_ptr())


def autocast(device: torch.device, precision: str, *, enabled: bool = True) -> AbstractContextManager[object]:
    if precision == "float32":
        return nullcontext()
    return torch.autocast(device.type, getattr(torch, precision), enabled=enabled)


def reseed(seed: int, device: torch.device = CPU) -> None:
    """Seed torch, NumPy and `random` from 64 bits."""
    # torch.manual_seed would visit every kind of accelerator, which takes as long as a small step.
    torch.default_generator.manual_seed(seed)
    if device is not CPU:
        torch.get_device_module(device).manual_seed(seed)
    # torch and NumPy run the same algorithm on 32 bits of seed: equal seeds would tie their draws.
    np.random.seed(seed >> 32)
    random.seed(seed)


@contextmanager
def preserved_randomness(device: torch.device = CPU) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def thread_count(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if before != threads:
        torch.set_num_threads(threads)
    try:
        yield
    finally:
        if before != threads:
            torch.set_num_threads(before)


@contextmanager
def steady_kernels() -> Iterator[None]:
    """torch's compilers change their kernels with the calls that they have seen, and each worker makes other calls.

    TorchScript does so after its first call, and torch.compile after its second shape.
    """
    from torch._dynamo import config  # It takes seconds, which any optimizer would spend too.

    with torch.jit.optimized_execution(False), config.patch(automatic_dynamic_shapes=False):
        yield


@contextmanager
def deterministic_kernels(device: torch.device) -> Iterator[None]:
    """Those of the CPU are so already. The script may still ask for warnings only."""
    if not runs_ahead(device):
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    cudnn, settings = torch.backends.cudnn, cast(Any, torch.utils.deterministic)
    mode, benchmark, fills = torch.get_deterministic_debug_mode(), cudnn.benchmark, settings.fill_uninitialized_memory
    torch.set_deterministic_debug_mode(mode or "error")
    cudnn.benchmark = settings.fill_uninitialized_memory = False
    try:
        yield
    except RuntimeError as error:
        if not (found := _NO_DETERMINISTIC_KERNEL.match(str(error))):
            raise
        raise UsageError(
            f"{found[1]} has no deterministic kernel on this device, so two runs would not give the same bits. Use "
            "another operation, or give that up: call torch.use_deterministic_algorithms(True, warn_only=True), "
            "or pass exact=False."
        ).with_traceback(error.__traceback__) from None
    finally:
        torch.set_deterministic_debug_mode(mode)
        cudnn.benchmark, settings.fill_uninitialized_memory = benchmark, fills
