"""One pass over a batch: the user's backward passes on this worker, and the reduction over all workers."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch

from abreast._utils.model_index import ModelIndex
from abreast._utils.tensors import gradients_are_finite
from abreast.accelerator import CPU, Readback, autocast, is_asynchronous, move, reseed
from abreast.comm import Communicator
from abreast.engine import metrics
from abreast.engine.accumulator import Accumulator, GradientUse
from abreast.engine.buffer_changes import BufferChanges, merge_changes
from abreast.engine.collectives import CollectiveWatch
from abreast.engine.compression import Compressor
from abreast.engine.late_buffers import find_stateful
from abreast.engine.loss_scale import LossScaler
from abreast.engine.module_buffers import BufferTracker
from abreast.errors import Notices, UsageError
from abreast.plan import MicroBatch, derive


class PassSettings(NamedTuple):
    comm: Communicator
    device: torch.device
    precision: str
    exact: bool
    notices: Notices
    collectives: CollectiveWatch


class GradientReport(NamedTuple):
    """What a worker tells the others after its micro-batches."""

    use: GradientUse
    sample_weights: list[float]
    """The sample counts of the losses that were given no weight."""
    token_weights: list[float]
    """The weights that were given with the other losses."""
    metrics: list[metrics.Term]
    changed_buffers: bool
    unrepeatable: Sequence[int] = ()
    """The micro-batches that were run twice for a joint loss, and gave other results."""

    def pack(self) -> tuple[Any, ...]:
        return self.use.pack(), *self[1:]


class GradientTotals(NamedTuple):
    """All workers' reports, combined. Its size does not grow with their number."""

    use: GradientUse
    weight: float
    """What the sum of the gradients is divided by."""
    tokens: float
    means: dict[str, float]
    changed_buffers: bool
    first_unrepeatable: int | None

    def pack(self) -> tuple[Any, ...]:
        return self.use.pack(), *self[1:]

    @classmethod
    def unpack(cls, message: Sequence[Any]) -> "GradientTotals":
        return cls(GradientUse.unpack(message[0]), *message[1:])


class Outcome(NamedTuple):
    """The result of a pass, which is the same on every worker. The gradient itself is in `.grad`."""

    means: dict[str, float]
    tokens: float
    is_finite: bool


class GradientPass:
    place = "`for ... in batch`"
    """The part of the script that runs it, for messages."""
    micro_batch: MicroBatch
    """The one that is being run."""
    counts = True
    """False while code is run that has been run before, here or on another worker, and must not be recorded twice."""

    def __init__(
        self,
        settings: PassSettings,
        model: ModelIndex,
        accumulator: Accumulator,
        scaler: LossScaler | None,
        compressor: Compressor | None,
        samples: int,
        seed: int,
        number: int,
    ) -> None:
        self.model = model
        self.saves_memory = accumulator.saves_memory
        self._settings = settings
        self._accumulator = accumulator
        self._scaler = scaler
        self._compressor = compressor
        self._seed = seed
        self._number = number
        self._readback = Readback()
        through_host = settings.comm.workers > 1 and not is_asynchronous(settings.comm.device)
        self._buffers = BufferTracker(model, self._readback, to_host=through_host)
        self._cleanups: list[Callable[[], None]] = [self._buffers.close, settings.collectives.exit]
        self._metrics = metrics.LocalMetrics(self._readback)
        self._sample_weights: list[float] = []
        self._token_weights: list[float] = []
        self._is_weighted: bool | None = None
        """Whether the current micro-batch's losses come with weights. It is None until the first of them."""
        # Weights go into the backward pass in this unit, which keeps float16 in range and rounds nothing.
        self.unit = (scaler.scale if scaler else 1.0) / (1 << samples.bit_length())
        self._watcher: Callable[[MicroBatch, Mapping[str, torch.Tensor]], None] | None = None
        self._used = 0
        """A bit mask of the parameters that have had a gradient."""
        self._unread_weight: torch.Tensor | None = None
        """The current micro-batch's weight, if it is still on its way to the host."""
        self._unread: list[tuple[torch.Tensor, int]] = []
        """Such weights of earlier micro-batches, each with the mask that it adds to `_used` unless it is 0."""

    def call_after_micro_batches(self, cleanup: Callable[[], None]) -> None:
        """It is also called if they are left early."""
        self._cleanups.append(cleanup)

    def read_back(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy on the host, which has its values after `report`."""
        return self._readback.copy(tensor)

    def watch(self, watcher: Callable[[MicroBatch, Mapping[str, torch.Tensor]], None]) -> None:
        """It is shown each micro-batch's gradients by name, which are still multiplied by its weight and by `unit`."""
        self._watcher = watcher
        self._accumulator.is_watched = True

    def accumulate(self, micro_batches: Iterable[MicroBatch]) -> Iterator[Any]:
        """Yields each micro-batch's data on the device, under its own seed. The caller then calls `backward`."""
        device, precision = self._settings.device, self._settings.precision
        try:
            self._settings.collectives.enter(self.place)
            for micro in micro_batches:
                self.micro_batch = micro
                self._is_weighted = None
                reseed(derive(self._seed, self._number, micro.number), device)
                data = micro.data if device is CPU else move(micro.data, device)
                self._accumulator.begin_micro_batch()
                with autocast(device, precision):
                    yield data
                self._fold()
                self._buffers.record(micro.number, micro.samples)
        except BaseException:
            self._abort()
            raise
        finally:
            self._clean_up()

    def backward(
        self, loss: torch.Tensor, weight: Any = None, retain_graph: bool = False, is_last: bool = False
    ) -> None:
        """`is_last` promises that no other call follows in this micro-batch, which saves a large model memory."""
        self._require_trainable(loss)
        self._read_weight()
        is_first, is_weighted = self._is_weighted is None, weight is not None
        if not is_first and self._is_weighted != is_weighted:
            raise UsageError(
                "batch.backward was called with and without a weight in one micro-batch, but a gradient has one "
                "denominator. Add the losses and call it once, or give each its own `for ... in batch` loop."
            )
        self._is_weighted = is_weighted
        if self._scaler and loss.dtype is torch.float16:
            loss = loss.float()
        factor: float | torch.Tensor
        if is_first and metrics.is_on_device(weight) and self._accumulator.can_discard:
            self._unread_weight = self._readback.copy(weight)
            self._metrics.add(self.micro_batch.number, "loss", loss, self._unread_weight)
            factor = (weight.detach().double() * self.unit).to(loss.dtype).view_as(loss)
        else:
            items = metrics.as_weight(weight) if is_weighted else self.micro_batch.samples
            # Several losses without a weight are over the same samples, which count once.
            adds_items = is_first or is_weighted
            self._metrics.add(self.micro_batch.number, "loss", loss, items, adds_items=adds_items)
            if not items:
                return
            if adds_items:
                self._count_items(items)
            factor = items * self.unit
        unread_weight = None if self._unread_weight is None else weight
        with autocast(self._settings.device, self._settings.precision, enabled=False):
            self._accumulator.backward(loss, factor, retain_graph, is_last, unread_weight)

    def add_metrics(self, weight: Any, values: Mapping[str, Any]) -> None:
        items: torch.Tensor | float = self.micro_batch.samples
        if weight is not None:
            items = self._readback.copy(weight) if metrics.is_on_device(weight) else metrics.as_weight(weight)
        for name, value in values.items():
            self._metrics.add(self.micro_batch.number, name, value, items)

    def losses(self) -> list[metrics.Term]:
        """Those of this worker's micro-batches."""
        return [term for term in self._metrics.terms() if term[1] == "loss"]

    def report(self) -> GradientReport:
        """The host waits for the device here, once for all that the micro-batches have sent it."""
        self._accumulator.finish()
        self._readback.wait()
        self._buffers.read_changes()
        for weight, used in self._unread:
            if items := metrics.as_weight(weight):
                self._token_weights.append(items)
                self._used |= used
        use = self._accumulator.report(self._used)
        changed_buffers = bool(self._buffers.changes)
        return GradientReport(use, self._sample_weights, self._token_weights, self._metrics.terms(), changed_buffers)

    def combine(self, packed_reports: Sequence[Sequence[Any]]) -> GradientTotals:
        """It gives the same result on every worker, so one can do it for all."""
        uses, samples, tokens, terms, changed_buffers, unrepeatable = zip(*packed_reports, strict=True)
        return GradientTotals(
            use=GradientUse.combine(uses, self._accumulator.first_busy_rank),
            weight=math.fsum(chain(*samples, *tokens)),  # It is exact, so the order does not matter.
            tokens=math.fsum(chain(*tokens)),
            means=metrics.means(chain(*terms)),
            changed_buffers=any(changed_buffers),
            first_unrepeatable=min(chain(*unrepeatable), default=None),
        )

    def reduce(self, totals: GradientTotals) -> Outcome:
        """Add the global mean to `.grad`. Every worker has the same totals, and so takes every decision alike."""
        scale = 1 / (totals.weight * self.unit) if totals.weight else 0.0
        known_finite = self._accumulator.reduce(totals.use, scale, self._compressor)
        is_finite = known_finite or gradients_are_finite(self.model.parameters.values())
        if self._scaler and totals.use.used:
            self._scaler.update(finite=is_finite)
        # What has ruined the gradient would ruin running statistics for good.
        if is_finite and totals.changed_buffers:
            self._merge_buffers()
        return Outcome(totals.means, totals.tokens, is_finite)

    def _require_trainable(self, loss: object) -> None:
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            found = f"has the shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else "is no tensor"
            raise UsageError(f"The loss {found}. Pass a tensor with one element, such as losses.mean().")
        if not self._accumulator.has_parameters:
            raise UsageError("Nothing trainable is attached. Call run.attach(model=model) before the loop.")

    def _abort(self) -> None:
        self._buffers.restore()
        self._accumulator.abort()

    def _clean_up(self) -> None:
        for cleanup in self._cleanups:
            cleanup()

    def _count_items(self, items: float) -> None:
        weights = self._token_weights if self._is_weighted else self._sample_weights
        weights.append(items)

    def _fold(self) -> None:
        if self._watcher is not None:
            self._watcher(self.micro_batch, self._accumulator.current_gradients())
        used = self._accumulator.fold()
        if self._unread_weight is None:
            self._used |= used
        else:
            self._unread.append((self._unread_weight, used))
            self._unread_weight = None

    def _read_weight(self) -> None:
        """A second loss must not be added to the gradient of a first that does not count, and may be NaN."""
        if self._unread_weight is not None:
            self._readback.wait()
            items, self._unread_weight = metrics.as_weight(self._unread_weight), None
            if items:
                self._count_items(items)
            else:
                self._accumulator.discard()

    def _merge_buffers(self) -> None:
        comm, device = self._settings.comm, self._settings.device
        merge_changes(comm, self._buffers.changes, self.model, device, self._apply_buffer_changes)

    def _apply_buffer_changes(self, changes: list[BufferChanges]) -> None:
        if self._settings.comm.workers > 1 and (stateful := find_stateful([one.caches for one in changes])):
            self._settings.notices.once(
                f"buffer {stateful}",
                f"forward passes make or resize the buffer {stateful} in a way that cannot be undone, so each worker "
                "keeps its own, and what reads it depends on the number of workers; register it with its final shape "
                "when the module is built, and change only its values",
            )
        if averaged := self._buffers.apply(changes, self._settings.device):
            self._settings.notices.once(
                "buffers",
                f"forward passes change the buffer {averaged[0]}; every micro-batch starts from the same value, and "
                "the buffer then takes the mean of their results (the last result, if it is not floating-point)",
            )
