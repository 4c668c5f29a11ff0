"""Records what the outermost modules are called with, and whether the call goes through DistributedDataParallel."""

import sys
import threading
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from abreast._utils import callsite
from abreast._utils.patching import observe
from abreast._utils.uncompiled import transparent
from abreast.check import source
from abreast.check.probe import digests
from abreast.check.probe.budget import Budget
from abreast.check.probe.model.buffers import BufferProbe
from abreast.check.probe.model.weights import WeightTracker
from abreast.check.probe.recording import emit, guarded, user_site
from abreast.check.records import DdpModes, ModelInput, Site

MAX_ROWS = 100_000
_MAX_CALLS = 2000


class ForwardProbe:
    def __init__(self, weights: WeightTracker, budget: Budget) -> None:
        self.depth = 0  # It is above 0 inside a module, a fetch or a backward pass, where no call is an outermost one.
        # These three describe the forward passes since the last backward pass.
        self.site: Site = None
        self.rows = 0
        self.ddp: DdpModes = {}
        self.has_batch_norm = False
        self.calls = 0  # How many outermost calls there have been.
        self._buffers = BufferProbe(budget)
        self._weights = weights
        self._budget = budget
        self._calls: Counter[Site] = Counter()
        self._rows: Counter[Site] = Counter()

    def install(self) -> None:
        """Replace `Module.__call__`, since a global forward hook would put every module on torch's slow path."""
        original, main = nn.Module.__call__, threading.main_thread

        @transparent
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self.depth or threading.current_thread() is not main():
                return original(module, *args, **kwargs)
            self._on_call(module, (args, kwargs))
            self.depth += 1
            self.calls += 1
            try:
                return self._buffers.call(module, partial(original, module, *args, **kwargs))
            finally:
                self.depth -= 1

        nn.Module.__call__ = call  # type: ignore[assignment]
        observe(DistributedDataParallel, "forward", self._on_wrapper)

    @guarded("replicas-diverge")
    def _on_wrapper(self, model: DistributedDataParallel, /, *_: Any, **__: Any) -> None:
        if torch.is_grad_enabled() and (wrapper := self._weights.wrappers.get(model)):
            self.ddp[wrapper.site] = "synced" if model.require_backward_grad_sync else "no_sync"

    @guarded("same-data", "eval-leak")
    def _on_call(self, module: nn.Module, arguments: Any) -> None:
        if next(module.parameters(), None) is None or self._budget.is_library:
            return
        if self._budget.is_out_of_time:
            self._budget.wait_to_be_killed()
        site, grad_enabled = user_site(), torch.is_grad_enabled()
        self._weights.has_modules = self._weights.has_modules or any(
            parameter.requires_grad for parameter in module.parameters()
        )
        if not self._budget.steps:
            self.has_batch_norm |= any(isinstance(one, _BatchNorm) and one.training for one in module.modules())
        parts = [part for part in digests.parts_of(arguments) if torch.is_tensor(part) and digests.rows_in(part)]
        if not parts or parts[0].grad_fn is not None:  # It is another module's output.
            return
        first, name = parts[0], type(module).__name__
        if grad_enabled:
            self.site, self.rows = _line_with_module() or site, len(first)
        if self._calls[site] < _MAX_CALLS:
            self._calls[site] += 1
            self._rows[site] += len(first)
            own = digests.row_digests(first)
            digest = digests.whole_digest([part for part in parts if part.grad_fn is None], {id(first): own})
            rows = own if self._rows[site] <= MAX_ROWS else None
            is_slice = first.untyped_storage().nbytes() >= 2 * first.nbytes
            emit(ModelInput(name, site, digest, len(first), rows, grad_enabled, module.training, is_slice))


def _line_with_module() -> Site:
    """Return the user's line in this stack that unwraps a model with `.module`, since that is the line to blame."""
    lines = [place[:2] for place in callsite.places_around(sys._getframe()) if callsite.is_users(place[0])]
    return next((site for site in lines if ".module" in source.code_at(site)), None)
