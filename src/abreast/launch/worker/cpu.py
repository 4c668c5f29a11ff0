"""Lets a script that was written for CUDA and NCCL run on the CPU, by imitating what it asks of the GPUs."""

import contextlib
import os
import sys
import time
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import device_mesh
from torch.overrides import TorchFunctionMode

from abreast._utils import callsite
from abreast._utils.patching import Function, intercept, patch
from abreast.errors import notify

_CPU = torch.device("cpu")
_NO_OPS = ("set_device", "synchronize", "empty_cache", "init", "ipc_collect", "set_per_process_memory_fraction")
_COUNTERS = ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved", "utilization")
_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Byte", "Char", "Bool")


def _tell_rank_0(what: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        notify(f"with --cpu, {what}")


on_substitute: Callable[[str], None] = cache(_tell_rank_0)
"""It hears of each stand-in that changes what the script does. A tool may replace it."""


def install(devices: int) -> None:
    properties = SimpleNamespace(name="CPU", total_memory=1 << 34, major=8, minor=0, multi_processor_count=1)
    answers = {
        **dict.fromkeys((*_NO_OPS, "reset_peak_memory_stats", "reset_max_memory_allocated")),
        **dict.fromkeys((*_COUNTERS, "current_device", "current_device_index", "current_device_idx"), 0),
        **dict.fromkeys(("set_device_index", "set_device_idx", "manual_seed", "manual_seed_all")),
        "current_accelerator": torch.device("cuda"),  # Scripts test its type before they wrap their model in DDP.
        "is_available": True,
        "is_bf16_supported": True,
        "device_count": devices,
        "get_device_name": "CPU",
        "get_device_capability": (8, 0),
        "get_device_properties": properties,
        "mem_get_info": (1 << 34, 1 << 34),
        "current_stream": _Stream(),
        "default_stream": _Stream(),
        "stream": contextlib.nullcontext(),
    }
    torch.overrides._push_mode(_CpuMode())
    for name, answer in answers.items():
        for module in (torch.cuda, torch.accelerator):
            _fake(module, name, _returning(answer))
    _fake(dist, "is_nccl_available", _returning(True))
    _fake_cuda_class("Stream", _Stream)
    _fake_cuda_class("Event", _Stream)
    _fake_cuda_class("device", lambda *_: contextlib.nullcontext())
    for name in _TYPES:
        setattr(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))
    intercept(dist, "init_process_group", _on_gloo)
    intercept(dist, "new_group", _on_gloo)
    intercept(dist, "barrier", lambda barrier, *args, device_ids=None, **kwargs: barrier(*args, **kwargs))
    intercept(nn.parallel.DistributedDataParallel, "__init__", _init_ddp)
    intercept(torch, "load", lambda load, *args, **kwargs: load(*args[:1], **kwargs | {"map_location": "cpu"}))
    intercept(device_mesh, "init_device_mesh", _on_cpu)
    intercept(torch, "set_default_device", _on_cpu)
    nn.SyncBatchNorm.forward = _plain_batch_norm  # type: ignore[method-assign, assignment]
    nn.parallel.DistributedDataParallel._passing_sync_batchnorm_handle = lambda *_: None  # type: ignore[method-assign]


class _CpuMode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.cuda or func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.Tensor.record_stream:
            return None
        if func is torch.device and args and _is_gpu(args[0]) and _is_called_by_the_script():
            args = ("cpu",)
        elif func is torch._C._nn._parse_to and args and _is_gpu(args[0]):
            args = ("cpu", *args[1:])
        elif func is torch.Tensor.to and len(args) > 1 and _is_gpu(args[1]):
            args = (args[0], _CPU, *args[2:])
        if _is_gpu(kwargs.get("device")):
            kwargs = kwargs | {"device": _CPU}
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        return func(*args, **kwargs)


def _is_gpu(device: object) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


def _on_cpu(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    return original(*("cpu" if _is_gpu(value) else value for value in args), **kwargs)


def _returning(answer: Any) -> Function:
    return lambda *_, **__: answer


def _is_called_by_the_script() -> bool:
    return callsite.is_users(sys._getframe(2).f_code.co_filename)


def _fake(owner: Any, name: str, fake: Function) -> None:
    """Only the script gets the fake. Libraries get the original, and so take their own paths for the CPU."""

    def make_wrapper(original: Function) -> Function:
        return lambda *args, **kwargs: (fake if _is_called_by_the_script() else original)(*args, **kwargs)

    patch(owner, name, make_wrapper)


def _fake_cuda_class(name: str, fake: Function) -> None:
    """The replacement is a class too, since libraries test against it and derive from it."""
    original = getattr(torch.cuda, name)

    def new(_cls: type, *args: Any, **kwargs: Any) -> Any:
        return (fake if _is_called_by_the_script() else original)(*args, **kwargs)

    setattr(torch.cuda, name, type(name, (original,), {"__new__": new}))


def _on_gloo(original: Function, /, *args: Any, device_id: Any = None, pg_options: Any = None, **kwargs: Any) -> Any:
    """Make a process group on Gloo, leaving out the two arguments that only NCCL takes."""

    def replaced(value: Any) -> Any:
        if isinstance(value, str) and "nccl" in value.lower() and "://" not in value:
            on_substitute("Gloo stood in for NCCL")
            return "gloo"
        return value

    return original(*map(replaced, args), **{key: replaced(value) for key, value in kwargs.items()})


def _init_ddp(init: Function, /, *args: Any, device_ids: Any = None, output_device: Any = None, **kwargs: Any) -> None:
    """Leave out `device_ids` and `output_device`, which as positional arguments follow `self` and the module."""
    init(*args[:2], *[None] * len(args[2:4]), *args[4:], **kwargs)


def _plain_batch_norm(self: nn.SyncBatchNorm, inputs: torch.Tensor) -> torch.Tensor:
    on_substitute("SyncBatchNorm needs GPUs, so it used each rank's own statistics and no collective")
    return nn.modules.batchnorm._BatchNorm.forward(self, inputs)


class _Stream:
    """A substitute for a CUDA stream or event. Nothing waits, since all work on the CPU is done at once."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self._time = 0.0

    def record(self, *_: Any) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: "_Stream") -> float:
        return (end._time - self._time) * 1e3

    def query(self, *_: Any) -> bool:
        return True

    synchronize = wait = wait_stream = wait_event = query
