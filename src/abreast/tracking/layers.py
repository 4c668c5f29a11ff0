"""Statistics of each layer's parameters, gradients and activations at one step."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from abreast._utils.model_index import ModelIndex
from abreast.accelerator import Readback
from abreast.comm import Communicator

Statistics = dict[str, dict[str, list[float]]]
"""By kind and then by name: the mean, the standard deviation and the largest magnitude."""


class _Moments(NamedTuple):
    elements: int
    mean: float
    squared_deviations: float
    largest: float


class _Measured(NamedTuple):
    elements: int
    numbers: torch.Tensor
    """The mean, the variance and the largest magnitude, on their way to the host."""

    def moments(self) -> _Moments:
        mean, variance, largest = self.numbers.tolist()
        return _Moments(self.elements, mean, variance * self.elements, largest)


class LayerStatistics:
    """Its hooks last for one pass over a batch, so other steps pay nothing."""

    def __init__(self, every: int, comm: Communicator) -> None:
        self._every = every
        self._comm = comm
        self._model = ModelIndex({})
        self._hooks = ExitStack()
        self._readback = Readback()
        self._activations: list[tuple[int, str, _Measured]] = []
        """Each has the number of its micro-batch and the name of its layer."""
        self._statistics: Statistics = {}

    def is_due(self, step: int) -> bool:
        return (step + 1) % self._every == 0

    def hook(self, model: ModelIndex, current_micro_batch: Callable[[], int | None]) -> None:
        """Nothing is recorded while `current_micro_batch` returns None."""

        def record(name: str, _module: Any, _inputs: Any, output: Any) -> None:
            first = output[0] if isinstance(output, tuple | list) and output else output
            number = current_micro_batch()
            if number is not None and isinstance(first, torch.Tensor) and (measured := self._measure(first)):
                self._activations.append((number, name, measured))

        self._model, self._activations = model, []
        for name, module in hookable_modules(model).items():
            if not module._modules:
                self._hooks.enter_context(module.register_forward_hook(partial(record, name)))

    def unhook(self) -> None:
        self._hooks.close()

    def gather(self) -> None:
        """All workers call it after the reduction. A later pass over the batch adds its own, as for a second model."""
        parameters = {} if self._comm.rank else self._model.parameters
        of_parameters = self._measure_all(parameters)
        of_gradients = self._measure_all({name: p.grad for name, p in parameters.items() if p.grad is not None})
        self._readback.wait()
        own = [(number, name, measured.moments()) for number, name, measured in self._activations]
        by_rank = self._comm.gather_object("gathering layer statistics", own)
        if self._comm.rank:
            return
        activations: dict[str, list[_Moments]] = {}
        for _, name, moments in sorted(chain(*by_rank), key=itemgetter(0)):
            activations.setdefault(name, []).append(moments)
        found = {
            "parameter": {name: _combined([measured.moments()]) for name, measured in of_parameters.items()},
            "gradient": {name: _combined([measured.moments()]) for name, measured in of_gradients.items()},
            "activation": {name: _combined(parts) for name, parts in activations.items()},
        }
        self._statistics = {kind: new | self._statistics.get(kind, {}) for kind, new in found.items()}

    def take(self) -> Statistics:
        """Returns what was gathered since the last call."""
        statistics, self._statistics = self._statistics, {}
        return statistics

    def _measure_all(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, _Measured]:
        return {name: measured for name, tensor in tensors.items() if (measured := self._measure(tensor))}

    def _measure(self, tensor: torch.Tensor) -> _Measured | None:
        if tensor.layout != torch.strided or tensor.is_nested or not tensor.numel() or not tensor.is_floating_point():
            return None
        values = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
        variance, mean = torch.var_mean(values, correction=0)
        low, high = torch.aminmax(values)
        return _Measured(values.numel(), self._readback.copy(torch.stack([mean, variance, torch.maximum(-low, high)])))


def hookable_modules(model: ModelIndex) -> dict[str, torch.nn.Module]:
    """Those whose bits a forward hook leaves alone."""

    def is_fused(module: torch.nn.Module) -> bool:
        """A hook would make torch.compile build another graph, and take an encoder layer off its fast path."""
        has_fast_path = isinstance(module, torch.nn.TransformerEncoderLayer) and not module.training
        return has_fast_path or hasattr(module, "_orig_mod") or bool(module._compiled_call_impl)

    fused = tuple(f"{name}." for name, module in model.modules.items() if is_fused(module))
    plain = {name: one for name, one in model.modules.items() if not isinstance(one, torch.jit.ScriptModule)}
    return {name: module for name, module in plain.items() if not f"{name}.".startswith(fused)}


def _combined(parts: list[_Moments]) -> list[float]:
    count = sum(part.elements for part in parts)
    mean = sum(part.elements * part.mean for part in parts) / count
    deviations = sum(p.squared_deviations + p.elements * (p.mean - mean) * (p.mean - mean) for p in parts)
    largest = math.nan if any(math.isnan(part.largest) for part in parts) else max(part.largest for part in parts)
    return [float(f"{value:.5g}") for value in (mean, math.sqrt(deviations / count), largest)]
