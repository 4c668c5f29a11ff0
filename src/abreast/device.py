"""All that differs between kinds of device: which one a worker takes, its generators, its precision."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch

from abreast.errors import UsageError

CPU = torch.device("cpu")
PRECISIONS = ("float32", "bfloat16")


def choose_device(wanted: str | torch.device, local_rank: int) -> torch.device:
    """Workers on one host take its accelerators in turn, unless `wanted` has an index."""
    if wanted == "auto":
        wanted = "cuda" if torch.cuda.is_available() else "cpu"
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


def autocast(device: torch.device, precision: str, *, enabled: bool = True) -> AbstractContextManager[object]:
    if precision == "float32":
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)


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
