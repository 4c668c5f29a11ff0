"""Reads a loss's autograd graph: its leaves, and what its means were divided by."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from abreast.check.records import LossTerm

_MEAN = 1  # This is how torch numbers reduction="mean".
_MAX_SCALAR_NODES = 64


def leaves_of(outputs: Sequence[Any]) -> list[Any]:
    """Return the nodes of the graph's leaves, roughly in the order of the forward pass."""
    waiting = [output.grad_fn for output in outputs if isinstance(output, torch.Tensor)]
    seen, leaves = set(), []
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if following := node.next_functions:
                waiting += [earlier for earlier, _ in following]
            elif isinstance(getattr(node, "variable", None), torch.Tensor):
                leaves.append(node)
    return leaves


def hook_loss_terms(loss: torch.Tensor, terms: list[LossTerm], hooks: ExitStack) -> None:
    """Append the loss's terms to `terms`, with hooks through which the backward pass fills in their factors."""
    for node, count, divisor, by_class in _reductions(loss.grad_fn, 1.0, set()):
        terms.append(LossTerm(count * divisor, math.nan, by_class, count))
        hooks.enter_context(node.register_prehook(partial(_set_factor, terms[-1], divisor)))


def _set_factor(term: LossTerm, divisor: float, gradients: Sequence[torch.Tensor | None]) -> None:
    if gradients[0] is not None and not gradients[0].is_complex():
        term.factor = float(gradients[0].detach()) * divisor


def _reductions(node: Any, divisor: float, seen: set[Any]) -> Iterator[tuple[Any, float, float, bool]]:
    """Yield each reducing node, its count, the constant that divides it later, and whether it has class weights."""
    if node is None or node in seen or len(seen) > _MAX_SCALAR_NODES or not node.next_functions:
        return
    seen.add(node)
    name, (first, at) = node.name(), node.next_functions[0]
    elements = 1 if first is None else math.prod(first._input_metadata[at].shape)
    if name.startswith("NllLoss") and node._saved_reduction == _MEAN:
        if (total := _saved(node, "total_weight")) is not None:
            is_unpacked = getattr(node._raw_saved_weight, "unpack_hook", None) is None
            yield node, total, divisor, is_unpacked and node._saved_weight is not None
    elif name.startswith("MeanBackward") or getattr(node, "_saved_reduction", None) == _MEAN:
        yield node, elements, divisor, False
    elif name.startswith("SumBackward") or hasattr(node, "_saved_reduction"):
        yield node, 1, divisor, False
    else:
        if name.startswith("DivBackward") and all(other is None for other, _ in node.next_functions[1:]):
            divisor *= _saved(node, "other") or 1
        for earlier, position in node.next_functions:
            if earlier is not None and math.prod(earlier._input_metadata[position].shape) == 1:
                yield from _reductions(earlier, divisor, seen)


def _saved(node: Any, name: str) -> float | None:
    """Read a saved number, unless a hook has packed it: unpacking could run a checkpointed forward pass again."""
    if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None) is not None:
        return None
    return float(getattr(node, f"_saved_{name}"))
