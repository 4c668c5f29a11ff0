"""Wraps torch's functions, to see or replace an unmodified script's calls. abreast's own code is never wrapped."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from abreast._utils.uncompiled import transparent

Function = Callable[..., Any]

COLLECTIVES = (
    *("all_reduce", "reduce", "broadcast", "gather", "scatter", "barrier", "monitored_barrier"),
    *("all_gather", "all_gather_single", "all_gather_into_tensor", "all_to_all", "all_to_all_single"),
    *("reduce_scatter", "reduce_scatter_single", "reduce_scatter_tensor"),
    *("all_gather_object", "broadcast_object_list", "gather_object", "scatter_object_list"),
)


def patch(owner: Any, name: str, make_wrapper: Callable[[Function], Function]) -> None:
    """Replace `owner.name` with `make_wrapper(original)`, unless this release of torch has no such function."""
    original = getattr(owner, name, None)
    if original is not None:
        setattr(owner, name, functools.wraps(original)(make_wrapper(original)))


def intercept(owner: Any, name: str, replacement: Function) -> None:
    """Turn each call of `owner.name` into `replacement(original, *args, **kwargs)`."""
    patch(owner, name, lambda original: lambda *args, **kwargs: replacement(original, *args, **kwargs))


def observe(
    owner: Any, name: str, before: Function | None = None, after: Function | None = None, always: Function | None = None
) -> None:
    """Run callbacks around each call of `owner.name`, except while torch.compile traces it.

    `before(*args, **kwargs)` runs first, and `after(result, *args, **kwargs)` runs if the call returns.
    `always(token, result)` gets what `before` returned. It also runs if the call raises, with None as the result.
    """

    def make_wrapper(original: Function) -> Function:
        @transparent
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(*args, **kwargs)
            token = before(*args, **kwargs) if before else None
            result = None
            try:
                result = original(*args, **kwargs)
            finally:
                if always:
                    always(token, result)
            if after:
                after(result, *args, **kwargs)
            return result

        return wrapper

    patch(owner, name, make_wrapper)
