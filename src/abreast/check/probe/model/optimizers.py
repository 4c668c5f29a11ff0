"""Records what each optimizer's step starts from and what it leaves, and audits the parameters that it holds."""

from collections import Counter
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from abreast._utils.patching import observe
from abreast.check.probe.digests import sketch
from abreast.check.probe.model.steps import StepProbe, gradients_of
from abreast.check.probe.model.weights import WeightTracker, parameters_of
from abreast.check.probe.recording import emit, guarded, user_site
from abreast.check.records import OptimizerAudit, OptimizerStep, Site

_KINDS = ("replicas-diverge", "stale-optimizer", "gradient-scale")
_RECENT_PASSES = 8


class OptimizerProbe:
    def __init__(self, steps: StepProbe, weights: WeightTracker) -> None:
        self._steps = steps
        self._weights = weights
        self._outermost: Optimizer | None = None
        self._nested = 0
        self._passes_before = 0
        self._known_weights = 0
        self._updates: Counter[Site] = Counter()
        self._updates_since_new_weights: Counter[Site] = Counter()

    def install(self) -> None:
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        for owner in (nn.Module, Optimizer):
            observe(owner, "load_state_dict", self._on_load)
        for scheduler in (LRScheduler, ReduceLROnPlateau):
            observe(scheduler, "step", self._on_scheduler)
        observe(nn.Module, "_apply", self._on_conversion)
        observe(nn.Module, "zero_grad", self._on_zeroing)
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            observe(nn.utils, name, self._on_clip)

    @guarded(*_KINDS)
    def _on_load(self, *_: Any, **__: Any) -> None:
        self._steps.loads[64:] = [user_site()]  # Past the limit, it replaces the last one.

    @guarded(*_KINDS)
    def _on_scheduler(self, *_: Any, **__: Any) -> None:
        if self._steps.current is not None:
            self._steps.scheduler = user_site()
            self._steps.scheduler_steps += 1

    @guarded(*_KINDS)
    def _on_conversion(self, module: nn.Module, *_: Any, **__: Any) -> None:
        if self._steps.conversion is None and any(map(self._weights.is_wrapped, module.parameters(recurse=False))):
            self._steps.conversion = user_site()

    @guarded(*_KINDS)
    def _on_zeroing(self, *_: Any, **__: Any) -> None:
        """Without an optimizer, this is the last chance to see the gradients that an update has used."""
        if (current := self._steps.current) is not None and not self._weights.optimizers:
            current.used = gradients_of(self._weights.tracked()) | current.used

    @guarded(*_KINDS)
    def _on_clip(self, *_: Any, **__: Any) -> None:
        if (current := self._steps.current) is not None:
            current.used = gradients_of(self._weights.tracked()) | current.used
            if not any(call.payload == "gradients" for call in current.calls):
                current.early_clip = user_site()

    @guarded(*_KINDS)
    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._outermost is not None:  # One optimizer may step another.
            self._nested += 1
            return
        self._outermost, self._passes_before = optimizer, self._steps.budget.passes
        self._record_update(optimizer)

    def _record_update(self, optimizer: Optimizer) -> None:
        if (current := self._steps.current) is None:
            return
        own = self._weights_of(optimizer)
        self._steps.on_update(set(map(id, own.values())))
        self._steps.mark_progress(is_applied=True)
        gradients = gradients_of(own)
        current.applied |= gradients
        current.used = gradients | current.used
        site = self._weights.optimizers.get(optimizer)
        rates = [float(1 if group.get("lr") is None else group["lr"]) for group in optimizer.param_groups]
        current.updates[64:] = [
            OptimizerStep(user_site(), site, _options(optimizer), _state(optimizer), list(own), rates)
        ]

    @guarded(*_KINDS)
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._nested:
            self._nested -= 1
            return
        self._outermost = None
        if self._steps.budget.passes != self._passes_before:  # It had a closure.
            self._record_update(optimizer)
        if (current := self._steps.current) is not None:
            current.after |= {name: sketch(weight) for name, weight in self._weights_of(optimizer).items()}
        self._audit_if_due(optimizer)

    def _weights_of(self, optimizer: Optimizer) -> dict[str, torch.Tensor]:
        held = set(map(id, parameters_of(optimizer)))
        return {name: weight for name, weight in self._weights.tracked().items() if id(weight) in held}

    def _audit_if_due(self, optimizer: Optimizer) -> None:
        """Audits come ever more rarely, and start again whenever new weights have appeared."""
        site = self._weights.optimizers.get(optimizer)
        if self._known_weights != len(self._weights.first_seen):
            self._known_weights = len(self._weights.first_seen)
            self._updates_since_new_weights.clear()
        self._updates[site] += 1
        self._updates_since_new_weights[site] += 1
        if self._updates_since_new_weights[site] in (1, 2, 4, 16):
            audit = self._audit_sharded if self._weights.is_sharded else self._audit
            audit(optimizer, site)

    def _audit_sharded(self, optimizer: Optimizer, site: Site) -> None:
        """Sharding replaces parameters, and the graph shows neither the old ones nor the new."""
        owned, held = self._weights.owners(), self._weights.ids_in_optimizers()
        stale = [p for p in parameters_of(optimizer) if id(p) not in owned and p.grad is None and p.requires_grad]
        idle = [name for name, p in self._weights.model_parameters(None) if p.grad is not None and id(p) not in held]
        emit(OptimizerAudit(site, self._updates[site], [str(list(p.shape)) for p in stale], idle, None))

    def _audit(self, optimizer: Optimizer, site: Site) -> None:
        weights, steps = self._weights, self._steps
        newest = max(steps.last_used.values(), default=0)
        live = {n: w for n, w in weights.tracked().items() if steps.last_used.get(n, 0) >= newest - _RECENT_PASSES}
        current = {id(weight) for name, weight in live.items() if steps.last_used.get(name, 0) == newest}
        unused = [p for p in parameters_of(optimizer) if id(p) not in current and p.requires_grad]
        if not unused:
            return
        weights.find_roots()
        owned, held = weights.owners().keys() - weights.displaced_ids(), weights.ids_in_optimizers()
        live = {name: weight for name, weight in live.items() if id(weight) in current or id(weight) in owned}
        in_live_models = {id(p) for _, p in weights.model_parameters(live.values())} | set(map(id, live.values()))
        stale = [p for p in unused if id(p) not in in_live_models]
        idle = {n: w for n, w in live.items() if id(w) not in held and sketch(w) == weights.first_seen.get(n)}
        if any(p.grad is not None for p in stale) and (self._updates_since_new_weights[site] == 1 or not idle):
            stale = []  # They are master copies, which are written back after the step.
        if not idle or {p.shape for p in stale}.isdisjoint(w.shape for w in idle.values()):
            stale = [p for p in stale if id(p) not in owned]  # The others belong to a model that trains later.
        replaced_at = next(filter(None, (weights.created_at.get(id(weight)) for weight in idle.values())), None)
        emit(OptimizerAudit(site, self._updates[site], [str(list(p.shape)) for p in stale], list(idle), replaced_at))


def _options(optimizer: Optimizer) -> dict[str, str]:
    groups = optimizer.param_groups
    return {
        f"{key} of group {number}" if len(groups) > 1 else key: str(value.tolist() if torch.is_tensor(value) else value)
        for number, group in enumerate(groups)
        for key, value in group.items()
        if isinstance(value, float | int | tuple | torch.Tensor)
    }


def _state(optimizer: Optimizer) -> str:
    first = next(filter(None, map(optimizer.state.get, parameters_of(optimizer))), None)
    if first is None:
        return "no state"
    return f"the state of step {float(first['step']):.0f}" if "step" in first else "state"
