"""A pass over a batch whose loss needs all samples at once. It has three stages:

1. Encode each micro-batch, keep its rows, and let go of its graph.
2. Gather all rows. Every worker computes the loss, and its gradient for the rows.
3. Encode each micro-batch again under the same seed, and back-propagate its part of that gradient.

The first stage runs backwards, so that its last graph is the one that the third needs first, and can be kept. Which
graphs are kept depends on the workers, and must change no bit. So the first stage runs with gradients enabled, since
torch may choose other kernels without them. It is also the only stage in which buffers and metrics count.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch

from abreast.accelerator import CPU, autocast, map_tensors, move, reseed
from abreast.engine import graph_hooks
from abreast.engine.accumulator import Gradients
from abreast.engine.gradient_pass import GradientPass, GradientReport, GradientTotals, Outcome
from abreast.engine.joint.held_buffers import HeldBuffers
from abreast.engine.joint.rows import Encoded, Rows, as_rows, differ, gather_rows
from abreast.errors import UsageError
from abreast.plan import MicroBatch, derive


class JointLoss(NamedTuple):
    encode: Callable[[Any], Any]
    loss: Callable[..., torch.Tensor]
    on_graph: Callable[[torch.Tensor], None]
    """It is shown the root of each graph that is back-propagated."""


class JointResult(NamedTuple):
    loss: torch.Tensor
    waiting: float
    """The seconds that gathering the rows has spent waiting for other workers."""
    communication: float


class _Kept(NamedTuple):
    rows: Rows
    buffers: HeldBuffers
    hook_count: int


class JointPass(GradientPass):
    """Call `run` in place of `accumulate` and `backward`."""

    place = "the functions of batch.joint_backward"
    weight: float
    """What the loss is multiplied by, as a micro-batch's is by its items."""

    def run(
        self,
        joint: JointLoss,
        micro_batches: Sequence[MicroBatch],
        prefetch: Callable[[list[MicroBatch]], Iterable[MicroBatch]] = iter,
    ) -> JointResult:
        self._joint = joint
        self._encoded: list[Encoded] = []
        self._first_rows: dict[int, Rows] = {}
        self._kept: _Kept | None = None
        self._differences: dict[int, torch.Tensor] = {}
        """By micro-batch, on their way to the host: whether `encode` gave other rows the second time."""
        try:
            self._settings.collectives.enter(self.place)
            for micro in prefetch(list(reversed(micro_batches))):
                self._encode_first(micro, keeps_graph=micro.number == micro_batches[0].number)
            own_rows = list(self._first_rows.values())
            gathered = gather_rows(self._settings.comm, self._encoded, own_rows, self._settings.device)
            self.counts = any(micro.number == 0 for micro in micro_batches)
            loss, of_parameters = self._differentiate_loss(gathered.batch)
            of_rows = [leaf.grad for leaf in gathered.batch.data]
            self.counts = False
            for stretch in (micro_batches[:1], prefetch(list(micro_batches[1:]))):
                for micro in stretch:
                    # Wherever micro-batch 0 is run, it brings the gradient of the parameters in the loss itself.
                    self._back_propagate(micro, of_rows, None if micro.number else of_parameters)
        except BaseException:
            self._abort()
            raise
        finally:
            self._kept = None
            self._clean_up()
        return JointResult(loss, gathered.waiting, gathered.communication)

    def backward(
        self, loss: torch.Tensor, weight: Any = None, retain_graph: bool = False, is_last: bool = False
    ) -> None:
        raise UsageError(
            f"batch.backward was called inside {self.place}. Let encode return that term for each sample and add its "
            "mean in loss, or give it a `for ... in batch` loop of its own."
        )

    def add_metrics(self, weight: Any, values: Mapping[str, Any]) -> None:
        if self.counts:
            super().add_metrics(weight, values)

    def report(self) -> GradientReport:
        report = super().report()
        return report._replace(unrepeatable=[number for number, differs in self._differences.items() if differs])

    def reduce(self, totals: GradientTotals) -> Outcome:
        if (number := totals.first_unrepeatable) is not None:
            raise UsageError(
                f"encode gave other results for micro-batch {number} when it was called again, so the gradient "
                "would be wrong. Let it draw only from the global generators of torch, NumPy and random, and keep "
                "anything that it changes in the buffers of an attached module."
            )
        return super().reduce(totals)

    def _encode(self, micro: MicroBatch) -> tuple[Rows, str]:
        device = self._settings.device
        self.micro_batch = micro
        reseed(derive(self._seed, self._number, micro.number), device)
        # A copy, since `encode` may change it, as with inputs.pop("labels").
        data = map_tensors(lambda one: one.clone() if one.device.type == device.type else one, micro.data)
        data = data if device is CPU else move(data, device)
        with self._autocast():
            result = self._joint.encode(data)
        return as_rows(result, micro.samples, device)

    def _encode_first(self, micro: MicroBatch, *, keeps_graph: bool) -> None:
        hook_count = graph_hooks.count_hooks()
        rows, problem = self._encode(micro)
        self._encoded.append(Encoded.of(micro, rows, problem))
        # A view, such as hidden[:, 0], would keep all of its base alive.
        self._first_rows[micro.number] = [one.detach().clone() for one in rows]
        held = HeldBuffers(self.model) if keeps_graph else None
        changed_only_values = self._buffers.record(micro.number, micro.samples)
        if held is not None and changed_only_values:
            held.note_reset()
            self._kept = _Kept(rows, held, hook_count)

    def _differentiate_loss(self, batch: MicroBatch) -> tuple[torch.Tensor, Gradients | None]:
        """Gives the rows their `.grad`, and returns the loss and the parameters' gradient.

        All workers compute the same, so parameters, buffers and metrics count only on the one with micro-batch 0.
        """
        self.micro_batch = batch
        reseed(derive(self._seed, self._number, "loss"), self._settings.device)
        with self._autocast():
            loss = self._joint.loss(*(leaf.clone() for leaf in batch.data))  # Leaves cannot be changed in place.
        self._require_trainable(loss)
        if not loss.requires_grad:
            raise UsageError(
                "The loss does not depend on anything that is trainable. Look for detach and no_grad in encode and "
                "loss, and around batch.joint_backward."
            )
        if self._scaler and loss.dtype is torch.float16:
            loss = loss.float()
        self._joint.on_graph(loss)
        weight = self.weight = float(1 << batch.samples.bit_length())  # A power of two rounds nothing.
        with self._autocast(enabled=False):
            gradients = self._accumulator.backward_apart(loss, weight * self.unit)
        if not self.counts:
            self._buffers.restore()
            return loss.detach(), None
        self._metrics.add(batch.number, "loss", loss, weight)
        self._sample_weights.append(weight)
        self._buffers.record(batch.number, batch.samples)
        return loss.detach(), gradients

    def _back_propagate(self, micro: MicroBatch, of_rows: Gradients, of_parameters: Gradients | None) -> None:
        device = self._settings.device
        kept, self._kept = self._kept, None
        if kept is not None and not kept.buffers.put_back():
            kept = None
        self.micro_batch = micro
        self._accumulator.begin_micro_batch(of_parameters, kept.hook_count if kept else None)
        rows = kept.rows if kept else []
        if kept is None and any(gradient is not None for gradient in of_rows):
            rows = self._encode_again(micro)
        places = move(torch.from_numpy(np.array(micro.places)), device)
        with self._autocast(enabled=False):
            pairs = zip(rows, of_rows, strict=False)
            terms = [_inner_product(one, whole, places) for one, whole in pairs if whole is not None]
            if terms := [term for term in terms if term.requires_grad]:
                root = sum(terms[1:], terms[0])
                self._joint.on_graph(root)
                reseed(derive(self._seed, self._number, micro.number, "backward"), device)
                self._accumulator.backward(root, 1.0, retain_graph=False, is_last=True, unread_weight=None)
        self._fold()
        self._buffers.restore()

    def _encode_again(self, micro: MicroBatch) -> Rows:
        """Returns no rows if they have other shapes than before."""
        first, (rows, _) = self._first_rows.pop(micro.number), self._encode(micro)
        is_deterministic = self._settings.exact and not torch.is_deterministic_algorithms_warn_only_enabled()
        self._differences[micro.number] = self._readback.copy(differ(first, rows, to_the_bit=is_deterministic))
        return rows if [one.shape for one in rows] == [one.shape for one in first] else []

    def _autocast(self, *, enabled: bool = True) -> AbstractContextManager[object]:
        return autocast(self._settings.device, self._settings.precision, enabled=enabled)


def _inner_product(rows: torch.Tensor, whole_gradient: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Its gradient for `rows` is their part of `whole_gradient`, to the bit."""
    gradient = whole_gradient.to_dense().index_select(0, places)
    return (rows * gradient.conj()).sum().real
