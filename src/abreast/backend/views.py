"""A tensor's memory, as the kernel is told of it."""

import torch

from abreast.errors import UsageError

View = tuple[int, ...]

_PYTHON = torch._C.DispatchKey.Python


def is_in_host_memory(tensor: torch.Tensor) -> bool:
    """False for other devices, and for subclasses such as DTensor that only stand for memory."""
    return tensor.is_cpu and (type(tensor) is torch.Tensor or not torch._C._dispatch_keys(tensor).has(_PYTHON))


def view_of(tensor: torch.Tensor, *, written: bool = True) -> View:
    """See unpack.h. Elements go in their logical order, so ranks need not agree on strides."""
    if tensor.is_contiguous():
        return tensor.data_ptr(), tensor.nbytes
    item = run = tensor.element_size()
    outer: list[int] = []
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if size == 1:
            continue
        if written and stride == 0:
            raise UsageError(
                "A collective cannot write to an expanded tensor, whose elements share memory. Pass tensor.clone()."
            )
        if not outer and stride * item == run:
            run *= size
        elif outer and stride * item == outer[-2] * outer[-1]:
            outer[-2] *= size
        else:
            outer += size, stride * item
    return tensor.data_ptr(), tensor.nbytes, run, *outer
