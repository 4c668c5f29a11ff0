"""All that a run records and shows: the history, digests, timings, layer statistics, progress, and the summary."""

import time
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import torch

from abreast.checkpoint.opening import OpenedRun
from abreast.comm import Transport
from abreast.data import BatchSource, LocalBatch
from abreast.engine import GradientPass, Outcome
from abreast.plan import Position, Speeds
from abreast.rundir.digests import StepDigest
from abreast.rundir.logs import LogLengths
from abreast.tracking.attempt import AttemptRecorder
from abreast.tracking.layers import LayerStatistics
from abreast.tracking.progress import Progress
from abreast.tracking.services.client import Relays, assign_id
from abreast.tracking.stopwatch import Stopwatch
from abreast.tracking.tracker import Tracker, Trackers
from abreast.training import observers
from abreast.training.attached import Attached
from abreast.training.digester import Digester
from abreast.training.observers import StepObserver
from abreast.training.options import Options
from abreast.training.state import TrainState

_MOST_STEPS_TO_COUNT = 20_000
"""If their sizes vary, counting more for a progress bar would delay the first step noticeably."""
_RUN_NUMBERS = count()
"""A replay has to know which of a script's runs this one is."""
_LAP_SECONDS = 1.0
_LONGEST_LAP_SHARE = 0.002


class RunLogger(StepObserver):
    """Every worker has one. Only rank 0 writes, and the first worker of any host that keeps a copy of the folder."""

    def __init__(
        self,
        options: Options,
        opened: OpenedRun,
        transport: Transport,
        state: TrainState,
        stopwatch: Stopwatch,
        attached: Attached,
        device: torch.device,
    ) -> None:
        is_first = transport.comm.rank == 0
        trackers = self._make_trackers(options.trackers if is_first else (), opened)
        self.recorder: AttemptRecorder = AttemptRecorder(opened.folder, opened.document, trackers)
        is_replay = observers.instrument.replays
        receiver = self._show_digest if is_replay else self.recorder.log_digest if opened.folder else None
        self.digester = Digester(attached, device, receiver, is_on=opened.has_folder or is_replay, is_prompt=is_replay)
        self._earlier_runs = next(_RUN_NUMBERS)
        self._hosts = opened.hosts
        self._transport = transport
        self._state = state
        self._stopwatch = stopwatch
        self._progress = Progress() if options.progress and is_first else None
        self._layers = LayerStatistics(options.layer_stats, transport.comm) if options.layer_stats else None
        self._began = self._lap_began = time.monotonic()
        self._samples_before_lap = 0
        self._speeds: Speeds | None = None
        self._last_step: int | None = None
        """The step at which the latest loop will end, if that is known."""

    def begin_attempt(self, step: int, lengths: LogLengths, changes: Mapping[str, list[str]]) -> None:
        """Cut the logs back to the checkpoint of that step, and record from there on."""
        self._samples_before_lap = self._state.samples
        placement = {"workers": self._transport.comm.workers, "hosts": self._hosts, "transport": self._transport.name}
        self.recorder.begin(
            step,
            lengths,
            {**placement, "earlier_runs": self._earlier_runs, **changes},
            is_copy=self._transport.comm.rank != 0,
        )

    def log(self, values: dict[str, float | str]) -> None:
        state = self._state
        state.metrics.update(values)
        self.recorder.log(state.step, state.samples, state.tokens, state.smoothed_loss, values)
        if self._progress is not None:
            self._progress.show(values)

    def on_loop_start(self, source: BatchSource, start: Position) -> None:
        total = source.count_steps(most=_MOST_STEPS_TO_COUNT if self._progress else 0)
        if total is None:
            total = source.schedule.steps
        self._last_step = None if total is None else self._state.step + max(0, total - start.batches)
        self._stopwatch.start()
        if self._progress is not None:
            self._progress.begin(total, start.batches)

    def on_step_start(self, step: int, local: LocalBatch) -> None:
        self._speeds = local.speeds
        if self._progress is not None:
            self._progress.advance(local.start.epoch, local.global_samples, ends_epoch=local.ends_epoch)

    def on_pass_start(self, step: int, gradients: GradientPass) -> None:
        if self._layers is not None and self._layers.is_due(step):
            self._layers.hook(gradients.model, lambda: gradients.micro_batch.number if gradients.counts else None)
            gradients.call_after_micro_batches(self._layers.unhook)

    def on_pass_end(self, step: int, outcome: Outcome) -> None:
        if self._layers is not None and self._layers.is_due(step):
            self._layers.gather()

    def on_step_end(self) -> None:
        self._log_layers()
        now = time.monotonic()
        if now - self._lap_began >= max(_LAP_SECONDS, (now - self._began) * _LONGEST_LAP_SHARE):
            self._log_lap()

    def on_loop_end(self) -> None:
        if self._progress is not None:
            self._progress.close()

    def write_summary(self, weights_sha256: str, checkpoints: dict[str, Any]) -> None:
        self._log_layers()
        self._log_lap()
        state, loop = self._state, self._state.loops.latest
        results = {
            "steps": state.step,
            "samples": state.samples,
            "tokens": state.tokens,
            "seconds": time.monotonic() - self._began,
            "workers": self._transport.comm.workers,
            "transport": self._transport.name,
            "weights_sha256": weights_sha256,
            "metrics": state.metrics,
        }
        sizes = {"size": loop.facts["size"], "micro": loop.facts["micro"]} if loop else {}
        self.recorder.write_summary(results | checkpoints | sizes)

    def close(self, error: BaseException | None) -> None:
        try:
            self.digester.close()
            self.on_loop_end()
        finally:
            self.recorder.end(self._state.step, error)

    def _make_trackers(self, given: Sequence[Tracker | str], opened: OpenedRun) -> Trackers:
        trackers = [one for one in given if not isinstance(one, str)]
        if names := [one for one in given if isinstance(one, str)]:
            assign_id(opened.document)
            folder = opened.folder.path if opened.folder else None
            trackers.append(Relays(names, folder, lambda: self.recorder.lengths().get("history", 0)))
        return Trackers(trackers)

    def _show_digest(self, step: int, digest: StepDigest) -> None:
        observers.instrument.on_digest(step, digest, self._state.smoothed_loss)

    def _log_layers(self) -> None:
        if self._layers is not None and (statistics := self._layers.take()):
            self.recorder.log_layers(self._state.step, statistics)

    def _log_lap(self) -> None:
        if lap := self._stopwatch.lap(self._speeds.slowdowns if self._speeds else None):
            samples = self._state.samples - self._samples_before_lap
            self.recorder.log_lap(self._state.step, self._last_step, samples, lap)
            self._lap_began = time.monotonic()
            self._samples_before_lap = self._state.samples
            if self._progress is not None:
                self._progress.note_lap(lap)
