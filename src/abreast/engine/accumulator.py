"""One worker's gradients through one pass over a batch.

A micro-batch's gradient is complete before it is added to any other, and is kept out of `.grad`.
So `.grad` behaves as in plain PyTorch: the pass adds its mean to whatever was there, and
`zero_grad` may stand before, inside or after the loop.

Gradients are normally folded into the slots when the micro-batch ends, and until then they take one more copy's worth
of memory. In a large model, each is freed as soon as autograd has made it, wherever that cannot change a bit:

- If its place in the slot is empty, it moves there, and autograd adds any further gradient to it in that place.
- If its place holds a sum, it is added at once only if no further gradient can follow in this micro-batch, since
  `(sum + first) + second` does not round like `sum + (first + second)`.
"""

import time
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import _engine_run_backward

from abreast._utils.tracing import traced
from abreast.accelerator import is_asynchronous, read_ahead
from abreast.comm import AsyncReducer, Transport
from abreast.engine import graph_hooks
from abreast.engine.compression import Compressor
from abreast.engine.gradient_buffers import GradientBuffers
from abreast.engine.overlap import Overlap, make_buckets
from abreast.engine.partial_sums import PartialSums
from abreast.errors import UsageError
from abreast.plan import Plan

Gradients = list[torch.Tensor | None]

_GRADIENT, _VERSION = attrgetter("grad"), attrgetter("_version")


class GradientUse(NamedTuple):
    """Which gradients a pass has made, on one worker or on all. Bit i of a mask stands for parameter i."""

    used: int
    earlier: int
    """The mask of the parameters that had a `.grad` before the pass."""
    overlap_invalid: bool
    """Whether a gradient has changed after its bucket was sent."""
    overlap_pays: bool
    """Whether the backward pass is long enough to hide the sums."""
    folds_early: bool
    """Whether the last micro-batch's gradients were known to be complete as autograd made them."""

    def pack(self) -> tuple[Any, ...]:
        """Masks travel as hexadecimal, since Python limits the length of decimal integers."""
        return hex(self.used), hex(self.earlier), *self[2:]

    @classmethod
    def unpack(cls, message: Sequence[Any]) -> "GradientUse":
        return cls(int(message[0], 16), int(message[1], 16), *message[2:])

    @classmethod
    def combine(cls, packed_by_rank: Sequence[Sequence[Any]], first_busy_rank: int) -> "GradientUse":
        masks, earlier, invalid, pays, folds_early = zip(*packed_by_rank, strict=True)
        used = 0
        for mask in set(masks):
            used |= int(mask, 16)
        return cls(used, int(earlier[first_busy_rank], 16), any(invalid), all(pays), all(folds_early))


class Accumulator:
    def __init__(
        self,
        transport: Transport,
        buffers: GradientBuffers,
        parameters: Mapping[str, torch.Tensor],
        plan: Plan,
        number: int,
        place: str,
    ) -> None:
        """`number` counts the passes over this batch, and `place` names the part of the script that runs this one."""
        allocations = buffers.allocations
        buffers.prepare(parameters, plan)
        self._is_warm = allocations == buffers.allocations
        self._backward_seconds = 0.0
        self._number = number
        self._place = place
        self._comm = transport.comm
        self._reducer = transport.reducer  # Read after the allocation, which may have replaced it.
        self._sums = PartialSums(buffers, plan.shares[self._comm.rank])
        self.has_parameters = bool(buffers.parameters)
        self.saves_memory = bool(buffers.large)
        """Whether the model is so large that `backward` has a use for `is_last`."""
        self.is_watched = False
        """If so, a micro-batch's gradients all stay until its end."""
        self.first_busy_rank = next((rank for rank, share in enumerate(plan.shares) if share.indices), 0)
        """With a sharded stream, any worker may be without a micro-batch."""
        self._buffers = buffers
        self._plan = plan
        self._overlap = self._begin_overlap()
        self._parameters = parameters
        self._versions = list(map(_VERSION, parameters.values()))
        self._had_gradient = {id(p): p.grad._version for p in parameters.values() if p.grad is not None}
        self._no_gradients: Gradients = [None] * len(buffers.parameters)
        self._current = self._no_gradients
        self._has_reclaimed = self._has_folded = False
        self._folds_early = self.saves_memory
        self._hook_count = 0
        """What `count_hooks` returns as long as the script has registered no hook in this micro-batch."""

    def _begin_overlap(self) -> Overlap | None:
        buffers, plan = self._buffers, self._plan
        expected = buffers.overlap_masks.get(self._number)
        if not expected or not isinstance(self._reducer, AsyncReducer):
            return None
        # On a device, memory counts for more than time. With one micro-batch, moving gradients makes room for a copy.
        is_tight = self.saves_memory and is_asynchronous(buffers.result.device)
        is_tight = is_tight and any(len(share.indices) > 1 for share in plan.shares)
        in_place = is_tight or buffers.folded_early[self._number]
        return Overlap(self._reducer, self._comm.rank, buffers, self._sums, plan, expected, in_place=in_place)

    def begin_micro_batch(self, gradients: Gradients | None = None, hook_count: int | None = None) -> None:
        """It starts with `gradients`. If its forward pass has been run, `hook_count` is from before that."""
        self._sums.begin_micro_batch()
        self._current = gradients or self._no_gradients
        self._hook_count = graph_hooks.count_hooks() if hook_count is None else hook_count

    @traced("backward")
    def backward_apart(self, loss: torch.Tensor, factor: float) -> Gradients:
        """Returns `factor` times the loss's gradient, which belongs to no micro-batch yet."""
        outer = self._swap(self._no_gradients)
        try:
            _backward(loss, torch.full_like(loss, factor), retain_graph=False)
        finally:
            gradients = self._swap(outer)
        return gradients

    @traced("backward")
    def backward(
        self,
        loss: torch.Tensor,
        factor: float | torch.Tensor,
        retain_graph: bool,
        is_last: bool,
        unread_weight: torch.Tensor | None,
    ) -> None:
        """Add `factor` times the loss's gradient to the current micro-batch's.

        `is_last` promises that no other call follows in this micro-batch. An `unread_weight` of 0 makes the gradient
        -0.0, which changes no sum. If another call follows, the caller has to read it first, and `discard` if it is 0.
        """
        is_hooked = self.saves_memory or (self._overlap is not None and self._sums.is_last_micro_batch)
        if is_hooked:
            self._reclaim_slots()
        self._sums.is_void = None if unread_weight is None else unread_weight.reshape(()) == 0
        outer = self._swap(self._current)
        began = time.perf_counter()
        seed = factor if isinstance(factor, torch.Tensor) else torch.full_like(loss, factor)
        try:
            if is_hooked:
                self._backward_with_hooks(loss, seed, retain_graph, is_last)
            else:
                _backward(loss, seed, retain_graph)
        finally:
            self._current = self._swap(outer)
            self._backward_seconds = time.perf_counter() - began

    def _backward_with_hooks(self, loss: torch.Tensor, seed: torch.Tensor, retain_graph: bool, is_last: bool) -> None:
        parameters, sums, count = self._buffers.parameters, self._sums, graph_hooks.count_hooks()
        # The script's hooks must find every `.grad` as autograd has left it.
        is_watched = self.is_watched or count != self._hook_count or any(map(graph_hooks.has_hooks, parameters))
        may_free = self.saves_memory and not is_watched and not graph_hooks.is_autograd_compiled()
        could_overlap = sums.is_last_micro_batch and isinstance(self._reducer, AsyncReducer)
        is_final = may_free and is_last and not retain_graph and (could_overlap or sums.top != 0)
        is_final = is_final and not graph_hooks.runs_foreign_code(loss)
        self._folds_early = is_final if sums.is_last_micro_batch else self.saves_memory
        overlap = self._overlap if could_overlap else None
        if overlap is not None and overlap.in_place and not is_final:
            overlap = None  # Its buckets wait for the end of the pass.

        def on_gradient(index: int) -> None:
            gradient = parameters[index].grad
            if gradient is None or gradient.layout is not torch.strided:
                return
            has_sum = sums.top >> index & 1
            if is_final and (has_sum or overlap is not None):
                sums.fold_early(index)
            elif may_free and not has_sum:
                sums.move(index)
            if overlap is not None:
                overlap.note_gradient(index)

        indices: Sequence[int] = range(len(parameters))
        if overlap is None:
            indices = [index for index in self._buffers.large if is_final or (may_free and not sums.top >> index & 1)]
        with graph_hooks.after_each_gradient(parameters, indices, on_gradient):
            self._hook_count += graph_hooks.count_hooks() - count
            _backward(loss, seed, retain_graph)

    @property
    def can_discard(self) -> bool:
        """What is folded or sent early cannot be taken back, so it becomes -0.0. That alters a complex sum's zeros."""
        return not self._buffers.has_complex

    def current_gradients(self) -> dict[str, torch.Tensor]:
        return {name: one for name, one in zip(self._buffers.names, self._current, strict=True) if one is not None}

    def discard(self) -> None:
        """Drop the current micro-batch's gradient."""
        self._current = self._no_gradients
        self._sums.discard()

    def _swap(self, gradients: Gradients) -> Gradients:
        previous = list(map(_GRADIENT, self._buffers.parameters))
        for parameter, old, new in zip(self._buffers.parameters, previous, gradients, strict=True):
            if old is not new:
                parameter.grad = new
        return previous

    def fold(self) -> int:
        """End a micro-batch. Returns the mask of the parameters that have had a gradient in it."""
        if not self._has_folded:
            self._has_folded = True
            self._require_untouched()
            self._reclaim_slots()
        gradients, self._current = self._current, self._no_gradients
        return self._sums.fold(gradients)

    def _reclaim_slots(self) -> None:
        """A `.grad` that was not cleared may still lie in the first slot, which is about to be written."""
        if self._has_reclaimed:
            return
        self._has_reclaimed = True
        self._buffers.reclaim()
        if not self._had_gradient:
            return
        for parameter, view in zip(self._buffers.parameters, self._buffers.views[0], strict=True):
            if (gradient := parameter.grad) is not None and gradient.data_ptr() == view.data_ptr():
                parameter.grad = moved = gradient.clone()
                is_untouched = self._had_gradient.get(id(parameter)) == gradient._version
                self._had_gradient[id(parameter)] = moved._version if is_untouched else -1

    def _require_untouched(self) -> None:
        written = {}
        for (name, parameter), version in zip(self._parameters.items(), self._versions, strict=True):
            if parameter._version != version:
                raise UsageError(
                    f"{name} was changed inside {self._place}, where each worker runs other micro-batches, so "
                    "the workers' copies would drift apart. Change parameters afterwards. "
                    "(An Embedding with max_norm changes its weight in the forward pass.)"
                )
            gradient = parameter.grad
            if gradient is None or self._had_gradient.get(id(parameter)) == gradient._version:
                continue
            if all(parameter is not known for known in self._buffers.parameters):
                raise UsageError(f"{name} was unfrozen inside {self._place}. Unfreeze it beforehand.")
            written[name] = gradient.to_dense().any()
        if not written:
            return
        for name, is_not_zero in zip(written, read_ahead(written.values()), strict=True):
            if is_not_zero:
                raise UsageError(
                    f"{name} got a gradient that the other workers will never see. Inside `for ... in batch`, "
                    "write batch.backward(loss) in place of loss.backward(), or use torch.autograd.grad."
                )

    def abort(self) -> None:
        if self._overlap is not None:
            self._overlap.abort()

    def finish(self) -> None:
        """Call it after the last micro-batch."""
        self._require_untouched()
        self._reclaim_slots()
        if self._overlap is not None:
            self._overlap.send_the_rest()

    def report(self, used: int) -> GradientUse:
        """`used` joins the masks of the micro-batches that count."""
        earlier = sum(1 << index for index, p in enumerate(self._buffers.parameters) if p.grad is not None)
        invalid = self._overlap is not None and self._overlap.is_invalid
        return GradientUse(used, earlier, invalid, self._overlap_pays(), self._folds_early)

    def _overlap_pays(self) -> bool:
        if not self._is_warm or not isinstance(self._reducer, AsyncReducer):
            return False
        # The host's clock says nothing of a device's work, and a device's copies are fast.
        if not self._has_folded or is_asynchronous(self._buffers.result.device):
            return True
        return self._backward_seconds > self._buffers.result.nbytes * self._reducer.overlap_cost

    def reduce(self, everyone: GradientUse, scale: float, compressor: Compressor | None) -> bool:
        """Add `scale` times all workers' sum to `.grad`. Returns True if that is known to be finite."""
        used, earlier = everyone.used, everyone.earlier
        if earlier or self._had_gradient:
            self._copy_earlier_gradients(earlier)
        finite, unsummed = True, used
        if self._overlap is not None:
            overlapped = self._overlap.finish(used, scale, invalid_anywhere=everyone.overlap_invalid)
            if overlapped is not None:
                finite, unsummed = overlapped, used & ~self._overlap.expected
        if (everyone.overlap_pays or self._overlap is not None) and compressor is None:
            self._plan_overlap(everyone)
        if unsummed:
            finite &= self._sum(unsummed, scale, compressor)
        for index, (parameter, view) in enumerate(zip(self._buffers.parameters, self._buffers.views[0], strict=True)):
            if used >> index & 1:
                parameter.grad = self._buffers.lend(view if parameter.grad is None else view.add_(parameter.grad))
        return finite and not earlier

    def _plan_overlap(self, everyone: GradientUse) -> None:
        """Overlap is turned off for good, by a mask of 0, if it has once failed or if there is only one bucket."""
        self._buffers.folded_early[self._number] = everyone.folds_early
        masks = self._buffers.overlap_masks
        known = masks.get(self._number)
        if not everyone.used or known == 0:
            return
        expected = everyone.used | (known or 0)
        if everyone.overlap_invalid:
            masks[self._number] = 0
        elif expected != known:
            masks[self._number] = expected if len(make_buckets(self._buffers, expected)) > 1 else 0

    def _sum(self, used: int, scale: float, compressor: Compressor | None) -> bool:
        self._sums.fill_missing(used)
        spans = self._buffers.covering_spans(used)
        if compressor is None:
            return not spans or self._reducer.reduce(self._plan, spans, scale)
        finite = True
        for span in spans:
            flat = span.of(self._buffers.result)
            own = flat.mul_(scale) if self._has_folded else flat.zero_()
            finite &= compressor.sum(own, self._buffers.views_within(span), (self._buffers.allocations, span))
        return finite

    def _copy_earlier_gradients(self, earlier: int) -> None:
        """A worker with no micro-batch has missed any `zero_grad` inside the loop, so all take a busy one's `.grad`."""
        if all(share.indices for share in self._plan.shares):
            return
        for index, parameter in enumerate(self._buffers.parameters):
            if earlier >> index & 1:
                if parameter.grad is None:
                    parameter.grad = torch.empty_like(parameter)
                self._comm.broadcast(parameter.grad, self.first_busy_rank)
            else:
                parameter.grad = None


def _backward(loss: torch.Tensor, gradient: torch.Tensor, retain_graph: bool) -> None:
    """`Tensor.backward` checks its arguments for a tenth of a small model's step. These are known to be right."""
    if type(loss) is torch.Tensor and loss.requires_grad:
        _engine_run_backward(
            (loss,), (gradient,), retain_graph, False, (), allow_unreachable=True, accumulate_grad=True
        )
    else:
        loss.backward(gradient, retain_graph=retain_graph)
