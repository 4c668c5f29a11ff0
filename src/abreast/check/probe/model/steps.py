"""Divides a rank's training into steps. A step ends when the weights change, by an optimizer or by any other means."""

import operator
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from abreast._utils.patching import observe
from abreast.check.probe.budget import Budget
from abreast.check.probe.digests import is_plain, sketch
from abreast.check.probe.model import graphs
from abreast.check.probe.model.forwards import ForwardProbe
from abreast.check.probe.model.weights import WeightTracker
from abreast.check.probe.randomness import RngTracer
from abreast.check.probe.recording import emit, guarded, user_site
from abreast.check.records import EARLY_STEPS, BackwardMark, BackwardPass, FinalWeights, Site, Sketches, TrainingStep

_KINDS = ("replicas-diverge", "uneven-weighting", "gradient-scale")
_MAX_PASSES = 256
_TRACED_PASSES = range(2, 6)


class StepProbe:
    def __init__(self, weights: WeightTracker, forwards: ForwardProbe, budget: Budget, rng: RngTracer) -> None:
        self.budget = budget
        self.current: TrainingStep | None = None
        self.in_backward = False
        self.has_joined = False  # After a Join, the ranks' steps can no longer be paired.
        self.loads: list[Site] = []
        self.scheduler: Site = None  # Where a scheduler last stepped.
        self.scheduler_steps = 0
        self.conversion: Site = None
        self.on_pass: Callable[[BackwardPass], None] = lambda _: None
        self.on_update: Callable[[set[int]], None] = lambda _: None  # It gets the ids of the weights about to change.
        self.last_used: dict[str, int] = {}  # The last backward pass that each weight took part in.
        self._weights = weights
        self._forwards = forwards
        self._rng = rng
        self._hooks = ExitStack()
        self._hooked: set[str] = set()
        self._is_synced = self._is_applied = False

    def install(self) -> None:
        observe(torch.autograd, "backward", self._before_backward, always=self._after_pass)
        observe(torch.autograd, "grad", self._before_grad, always=self._after_pass)

    @guarded(*_KINDS)
    def _before_backward(self, tensors: Any, *_: Any, **__: Any) -> bool:
        outputs = _listed(tensors)
        nodes = graphs.leaves_of(outputs)
        return self._before_pass(outputs, [node.variable for node in nodes], nodes)

    @guarded(*_KINDS)
    def _before_grad(self, outputs: Any, inputs: Any, *_: Any, **__: Any) -> bool:
        leaves = [tensor for tensor in _listed(inputs) if is_plain(tensor) and tensor.is_leaf]
        return self._before_pass(_listed(outputs), leaves, [])

    def _before_pass(self, outputs: Sequence[Any], leaves: list[torch.Tensor], nodes: list[Any]) -> bool:
        """Return whether this is an outermost backward pass that trains."""
        if self.budget.is_library:
            return False
        with self._rng.paused():
            trained = self._weights.track_leaves(leaves)
            if self.in_backward:  # Reentrant checkpointing shows its weights only now.
                self._hook_gradients(trained)
                return False
            if not trained and not (leaves and (self._weights.is_sharded or self._forwards.site)):
                return False
            step = self._begin_step_if_changed(list(trained.values()))
            forwards, unhooked = self._forwards, self._weights.unhooked(nodes)
            no_sync = not all(model.require_backward_grad_sync for model in self._weights.wrappers)
            backward = BackwardPass(
                user_site(), forwards.site, forwards.rows, forwards.ddp, [], forwards.has_batch_norm, no_sync, unhooked
            )
            self._forwards.site, self._forwards.ddp = None, {}
            step.passes[_MAX_PASSES:] = [backward]  # Past the limit, it replaces the last one.
            self.budget.passes += 1
            self._is_synced = "synced" in backward.ddp.values() or self._weights.is_sharded
            self._is_applied = False
            self.budget.is_between_updates = self._is_synced and not self._weights.optimizers
            emit(BackwardMark(backward.site))
            self.on_pass(backward)
            self._hook_gradients(trained)
            for loss in outputs:
                if self.budget.steps < EARLY_STEPS and isinstance(loss, torch.Tensor) and loss.numel() == 1:
                    graphs.hook_loss_terms(loss, backward.terms, self._hooks)
            self.in_backward = True
            self._forwards.depth += 1
        self._rng.stop()
        return True

    def _begin_step_if_changed(self, trained: list[torch.Tensor]) -> TrainingStep:
        self.budget.start_clock()
        now, before = self._weights.sketches(), self.current
        if before is not None and not before.updates and not _any_changed(before.weights, now):
            before.weights |= now
            return before
        self._end_step()
        if self.budget.is_over:
            emit(FinalWeights(now))
            self.budget.wait_to_be_killed()
        if self.budget.passes == 0:  # Frozen parameters are compared this once.
            now = {name: sketch(p) for name, p in self._weights.model_parameters(trained) if is_plain(p)} | now
        self.current = TrainingStep(
            now, self.loads, scheduler=self.scheduler, scheduler_steps=self.scheduler_steps, conversion=self.conversion
        )
        self.loads, self.scheduler_steps, self.conversion = [], 0, None
        return self.current

    def _hook_gradients(self, trained: dict[str, torch.Tensor]) -> None:
        """Hook the weights, to see this rank's own gradients before anything averages them."""
        assert self.current is not None
        for name, weight in trained.items():
            if name not in self._hooked and is_plain(weight):
                self._hooked.add(name)
                self.last_used[name] = self.budget.passes
                self.current.weights.setdefault(name, self._weights.first_seen[name])
                if self.budget.steps >= EARLY_STEPS:
                    self.current.local[name] = ()
                    continue
                if weight.grad is None:
                    self.current.local.pop(name, None)
                self._hooks.callback(weight.register_hook(partial(self._add_local, self.current.local, name)).remove)

    @guarded(*_KINDS)
    def _add_local(self, local: Sketches, name: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None and is_plain(gradient):
            new = sketch(gradient)
            local[name] = tuple(map(operator.add, local[name], new)) if name in local else new

    @guarded(*_KINDS)
    def _after_pass(self, is_outermost: bool | None, _result: object) -> None:
        if not is_outermost or self.current is None:
            return
        self.in_backward = False
        self._forwards.depth -= 1
        self._hooks.close()
        self._hooked.clear()
        trained = {name: weight for name, weight in self._weights.tracked().items() if name in self.current.local}
        # Later on, the optimizer's view of gradients that DDP has averaged will do.
        is_seen_later = self.budget.steps >= EARLY_STEPS and self._is_synced and self._weights.optimizers
        self.current.reduced = {} if is_seen_later else gradients_of(trained)
        self.current.elements = sum(weight.numel() for weight in trained.values())
        if self.budget.passes in _TRACED_PASSES:
            self._rng.trace_loop()

    def mark_progress(self, *, is_synced: bool = False, is_applied: bool = False) -> None:
        """Record that the last backward pass's gradients have been averaged or applied."""
        self._is_synced |= is_synced
        self._is_applied |= is_applied or not self._weights.optimizers
        self.budget.is_between_updates = self._is_synced and self._is_applied

    def has_updated(self, weight: torch.Tensor | None) -> bool:
        """Return whether this step has updated that weight, or with None any weight."""
        if self.current is None:
            return False
        name = self._weights.name_of(weight) if weight is not None else next(iter(self.current.local), None)
        weight = self._weights.tracked().get(name or "")
        if name is None or weight is None or name not in self.current.weights:
            return bool(self.current.updates)
        return name in self.current.after or _any_changed(self.current.weights, {name: sketch(weight)})

    def _end_step(self) -> None:
        if self.current is not None:
            self.budget.steps += 1
            if not self.has_joined:
                emit(self.current)
        self.current = None

    @guarded(*_KINDS)
    def finish(self) -> None:
        self._rng.stop()
        if self.current is not None and not self.in_backward:
            self._end_step()
            emit(FinalWeights(self._weights.sketches()))


def gradients_of(weights: dict[str, torch.Tensor]) -> Sketches:
    return {name: sketch(p.grad) for name, p in weights.items() if p.grad is not None and is_plain(p.grad)}


def _any_changed(before: Sketches, now: Sketches) -> bool:
    """Sketches that differ are also compared as text, in which NaN equals itself."""
    return any(name in before and before[name] != new and str(before[name]) != str(new) for name, new in now.items())


def _listed(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else [value]
