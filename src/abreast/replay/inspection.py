"""Looks inside one pass over a batch: at each micro-batch's loss and gradient, and at what the layers give."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from abreast.engine import GradientPass, JointPass
from abreast.plan import MicroBatch
from abreast.replay.findings import MicroBatchFindings
from abreast.tracking.layers import hookable_modules

_FAR_LARGER = 3
_OUTPUT, _MASK, _BACKWARD, _PARAMETER = range(4)


class _NotFinite(NamedTuple):
    precedence: int
    """The lowest is reported, and among equals the earliest."""
    layer: str | None
    text: str
    rows: list[int]


class PassInspector:
    """It only reads, so the pass gives the bits that it would give without it."""

    def __init__(self, gradients: GradientPass, loop: int) -> None:
        self._gradients = gradients
        self._loop = loop
        self._found: dict[int, MicroBatchFindings] = {}
        self._not_finite: dict[int, _NotFinite] = {}
        self._row_squares: dict[int, Any] = defaultdict(float)
        hooks = ExitStack()
        for name, module in hookable_modules(gradients.model).items():
            hooks.enter_context(module.register_forward_hook(partial(self._after_forward, name)))
        gradients.call_after_micro_batches(hooks.close)
        gradients.watch(self._after_micro_batch)

    def finish(self, batch_loss: float) -> list[MicroBatchFindings]:
        """Those of this worker. In a joint pass, each has the whole batch's loss and its own part of the gradient."""
        sums, weights = defaultdict[int, float](float), defaultdict[int, float](float)
        for number, _, weighted, weight in self._gradients.losses():
            sums[number] += weighted
            weights[number] += weight
        for number, found in self._found.items():
            weight = weights[number]
            found.loss = sums[number] / weight if weight else math.nan
            if isinstance(self._gradients, JointPass):
                weight, found.loss = self._gradients.weight, batch_loss
            found.has_weight = weight > 0
            found.gradient_norm = found.gradient_norm / (weight * self._gradients.unit) if weight else 0.0
            if found.is_finite:
                found.suspects = _far_larger(self._row_squares.get(number))
            else:
                self._explain(found)
        return list(self._found.values())

    def _explain(self, found: MicroBatchFindings) -> None:
        first = self._not_finite.get(found.number)
        if not math.isfinite(found.loss) and (first is None or first.precedence > _MASK):
            found.not_finite = "the loss is not finite, although the output of every layer that could be watched is"
            found.suspects = first.rows if first else []
        elif first is not None:
            found.not_finite, found.layer, found.suspects = first.text, first.layer, first.rows

    def _after_micro_batch(self, micro: MicroBatch, gradients: Mapping[str, torch.Tensor]) -> None:
        norms = {name: _norm(gradient).item() for name, gradient in gradients.items()}
        indices = None if micro.indices is None else micro.indices.tolist()
        self._found[micro.number] = MicroBatchFindings(
            micro.number, self._loop, indices, gradient_norm=math.hypot(*norms.values())
        )
        if name := next((name for name in reversed(norms) if not math.isfinite(norms[name])), None):
            self._note(
                micro, _PARAMETER, name.rpartition(".")[0] or name, f"the gradient of {name} is not finite", None
            )

    def _after_forward(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        micro, label = self._gradients.micro_batch, f"{name} ({type(module).__name__})"
        given, outputs = list(_numbers(inputs)), list(_numbers(output))
        with suppress(RuntimeError):  # Under vmap, no value can be read.
            if (bad := next((one for one in outputs if not one.isfinite().all()), None)) is not None:
                source = next((one for one in given if (one.isnan() | one.isposinf()).any()), None)
                text = f"the first layer whose output is not finite is {label}"
                text += "" if source is None else ", and its input was not finite already"
                is_mask = not (bad.isnan() | bad.isposinf()).any()  # Masks hold minus infinity on purpose.
                self._note(micro, _MASK if is_mask else _OUTPUT, name, text, bad if source is None else source)
            has_parameters = any(parameter.requires_grad for parameter in module.parameters(recurse=False))
            sizes = _row_norms(given[0], micro.samples) if given else 1.0
            for one in outputs[:1]:
                if one.requires_grad:
                    one.register_hook(partial(self._on_gradient, micro, name, label, sizes if has_parameters else None))

    def _on_gradient(self, micro: MicroBatch, name: str, label: str, sizes: Any, gradient: torch.Tensor | None) -> None:
        """For a linear layer, a sample's gradient norm is its input's norm times that of its output's gradient."""
        if gradient is None or gradient.layout is not torch.strided:
            return
        with suppress(RuntimeError):
            if not gradient.isfinite().all():
                text = f"the forward pass is finite, and the backward pass first is not at the output of {label}"
                self._note(micro, _BACKWARD, name, text, gradient)
            if sizes is not None and (norms := _row_norms(gradient, micro.samples)) is not None:
                self._row_squares[micro.number] += (norms * sizes).square()

    def _note(self, micro: MicroBatch, precedence: int, layer: str, text: str, values: torch.Tensor | None) -> None:
        if micro.number not in self._not_finite or precedence < self._not_finite[micro.number].precedence:
            norms = None if values is None else _row_norms(values, micro.samples)
            rows = [] if norms is None else (~norms.isfinite()).nonzero().flatten().tolist()
            is_telling = len(rows) < micro.samples or micro.samples == 1
            self._not_finite[micro.number] = _NotFinite(precedence, layer, text, rows if is_telling else [])


def _numbers(value: Any) -> Iterator[torch.Tensor]:
    for leaf in tree_leaves(value):
        is_dense = isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided and not leaf.is_nested
        if is_dense and leaf.is_floating_point():
            yield leaf


def _norm(tensor: torch.Tensor, dim: int | None = None) -> torch.Tensor:
    """In float64, where the square of no float32 overflows."""
    values = tensor.detach().to_dense()
    norm: torch.Tensor = torch.linalg.vector_norm(
        values.abs() if values.is_complex() else values, dim=dim, dtype=torch.float64
    )
    return norm.cpu()


def _row_norms(tensor: torch.Tensor, samples: int) -> torch.Tensor | None:
    """Returns None unless the tensor has a row for each sample."""
    return (
        _norm(tensor.detach().reshape(samples, -1), dim=1)
        if tensor.shape[:1] == (samples,) and tensor.numel()
        else None
    )


def _far_larger(squares: torch.Tensor | None) -> list[int]:
    if squares is None:
        return []
    values, rows = squares.sqrt().sort(descending=True)
    return [int(rows[0])] if len(values) == 1 or values[0] > _FAR_LARGER * values[1] else []
