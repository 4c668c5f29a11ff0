"""Gives DDP the Python twin of its C++ hook for float16, which cannot read a future that Python has made."""

import functools
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from abreast.backend.group import Group


@functools.cache
def install() -> None:
    stock = DistributedDataParallel._register_builtin_comm_hook

    @functools.wraps(stock)
    def register(self: DistributedDataParallel, comm_hook_type: Any) -> None:
        if isinstance(self.process_group, Group) and comm_hook_type == dist.BuiltinCommHookType.FP16_COMPRESS:
            from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

            self.register_comm_hook(self.process_group, fp16_compress_hook)
        else:
            stock(self, comm_hook_type)  # type: ignore[no-untyped-call]

    DistributedDataParallel._register_builtin_comm_hook = register  # type: ignore[method-assign]
