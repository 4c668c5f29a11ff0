"""Brings the arguments of a collective into one form, whichever way it was called."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist


class _Heard(Exception):
    """Carries a call's arguments out through torch."""


class Echo(dist.ProcessGroup):
    """Has torch expand a short form such as allreduce(tensor), since the forms differ between releases."""

    def expand(self, name: str, arguments: Sequence[Any], named: dict[str, Any]) -> tuple[Any, ...] | None:
        """None if this release would take the call straight to a backend."""
        try:
            getattr(dist.ProcessGroup, name)(self, *arguments, **named)
        except _Heard as heard:
            return heard.args
        except RuntimeError:  # It has no backend.
            pass
        return None

    def hear(self, *arguments: Any) -> NoReturn:
        """Stands for every collective."""
        raise _Heard(*arguments)


def settled(values: Sequence[Any], tensors: list[torch.Tensor]) -> list[Any]:
    """A copy with lists of its own, since the caller may reuse theirs. All tensors are also added to `tensors`."""
    copy = []
    for value in values:
        if isinstance(value, torch.Tensor):
            # What a functional collective returned, where other ranks may well pass a plain tensor.
            if type(value).__name__ == "AsyncCollectiveTensor":
                value = value.trigger_wait()  # type: ignore[attr-defined]
            tensors.append(value)
        elif isinstance(value, list | tuple):
            value = settled(value, tensors)
        copy.append(value)
    return copy
