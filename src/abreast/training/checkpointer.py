"""Decides when a checkpoint is taken, and what is in it.

A *snapshot* is a copy of the state in memory. One is taken whenever a loop ends, since the script's own code runs
next, and it is written only if it is due or the run ends.
"""

import contextlib
import time
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from abreast._utils.tensors import digest
from abreast.accelerator import Readback
from abreast.checkpoint import compatibility, state
from abreast.checkpoint.files.staging import StagedFile, Stager, require_storable
from abreast.checkpoint.files.writer import CheckpointWriter
from abreast.checkpoint.opening import OpenedRun
from abreast.checkpoint.policy import BestValue, SavePolicy
from abreast.comm import Communicator
from abreast.data import LocalBatch
from abreast.errors import AbreastError, Notices, cannot_write
from abreast.introspection import Candidates
from abreast.rundir.formats import CHECKPOINTS
from abreast.sharding import ShardingManager
from abreast.training.attached import Attached, PlainDict
from abreast.training.guard import StepGuard
from abreast.training.logger import RunLogger
from abreast.training.resuming.history import ScriptHistory
from abreast.training.signals import STOPS, SignalHandler, most_urgent
from abreast.training.state import LoopState, TrainState

_NESTED = (
    "run.batches was called while another loop over it was in a batch. Checkpoints are taken only between the outer "
    "loop's batches, and do not hold the inner one's position. If the outer loop is over, call close() on its iterator"
)
_SIDE_BY_SIDE = "several loops over run.batches are open, so checkpoints are taken only between the first one's batches"


@dataclass
class _Snapshot:
    contents: dict[str, Any]
    files: dict[str, StagedFile]
    deferred: dict[str, state.DeferredOptimizer]
    is_written: bool
    after_break: bool = False
    """An exception leaves a loop in the same way, perhaps in the middle of an update."""


class Checkpointer:
    """Every worker has one, and calls it alike. Only a worker that has the folder takes snapshots."""

    def __init__(
        self,
        policy: SavePolicy,
        opened: OpenedRun,
        comm: Communicator,
        notices: Notices,
        train_state: TrainState,
        attached: Attached,
        history: ScriptHistory,
        sharding: ShardingManager,
        guard: StepGuard,
        signals: SignalHandler,
        logger: RunLogger,
    ) -> None:
        self.has_folder = opened.has_folder
        self._opened = opened
        self._policy = policy
        self._comm = comm
        self._notices = notices
        self._state = train_state
        self._attached = attached
        self._history = history
        self._sharding = sharding
        self._guard = guard
        self._signals = signals
        self._logger = logger
        self._recorder = logger.recorder
        last = opened.own_checkpoint
        self._writer = CheckpointWriter(opened.store, policy.keep, last, self._recorder.sync) if opened.store else None
        self._best = BestValue(policy, last.contents["best"] if last else None)
        self._stager = Stager()
        self._snapshot: _Snapshot | None = None
        self._saved_step = last.contents["step"] if last else 0
        self._saved_time = time.monotonic()
        self._step_of_latest_batch = 0

    def begin_attempt(self, resumed: Mapping[str, Any], changes: Mapping[str, list[str]]) -> None:
        """The run is going to train, from a checkpoint's contents or from none. So far its folder is unchanged."""
        lengths = resumed.get("logs", {})
        if self._writer is not None:
            try:
                self._writer.store.tidy()
                if self._opened.is_fork:
                    lengths = self._opened.copy_parents_logs(lengths)
            except OSError as error:
                raise cannot_write(self._writer.store.path, error) from error
        self._logger.begin_attempt(resumed.get("step", 0), lengths, changes)

    def attach(self, objects: Mapping[str, Any]) -> None:
        if self.has_folder:
            for name, thing in objects.items():
                require_storable(state.capture(name, thing).tensors)  # Now, and not after hours of training.

    def note_loop_start(self, loop: LoopState) -> None:
        if self.has_folder and loop.nested:
            self._notices.once("nested", _NESTED)
        elif self.has_folder and self._state.loops.open:
            self._notices.once("side by side", _SIDE_BY_SIDE)

    def note_step_start(self) -> None:
        self._step_of_latest_batch = self._state.step

    def note_logged(self, values: Mapping[str, float | str]) -> None:
        """A new best value is saved at the next boundary between steps, unless the weights may change before it."""
        if self._writer is None or not self._best.improve(self._state.step, values):
            return
        is_in_loop = bool(self._state.loops.open)
        if not is_in_loop and self._has_current_snapshot():
            self._write_snapshot()
        elif not is_in_loop or self._step_of_latest_batch == self._state.step:
            self._write_best_weights()

    def between_steps(
        self, loop: LoopState, next_batch: LocalBatch | None, *, signals_exchanged: bool, must_save: bool = False
    ) -> None:
        """Here the state is whole. There is no `next_batch` at a loop's end. All workers act on the same signal."""
        if not self.has_folder or not self._state.loops.leads(loop):
            return
        if not signals_exchanged:
            self._signals.agree(self._comm.combine("run.batches", self._signals.report(), most_urgent))
        signal = self._signals.take_agreed()
        is_due = self._writer is not None and (must_save or bool(signal) or self._is_due())
        needs_snapshot = is_due or next_batch is None
        with self._sharding.gathered_on_rank_zero(wanted=needs_snapshot):
            if self._writer is not None:
                self._writer.poll()
                is_new = self._state.step > self._saved_step or self._best.unsaved is not None
                if needs_snapshot:
                    self._logger.digester.before_wait(Readback().copy)
                if snapshot := needs_snapshot and self._take_snapshot(describe_batch(loop, next_batch)):
                    self._logger.digester.after_wait()
                if snapshot and is_due and is_new:
                    self._write_snapshot()
        if signal in STOPS or must_save:
            self._stop(signal)

    def after_break(self) -> None:
        """Python ignores what a closing generator raises, so an error of the writer is left for later."""
        # A current snapshot is from this step's boundary, after which a resumed script will leave again.
        if self._writer is None or self._has_current_snapshot() or self._writer.has_failed():
            return
        if snapshot := self._take_snapshot(None):
            snapshot.after_break = True

    def finish(self) -> dict[str, Any] | None:
        """Save the end of the run. Returns the summary's entries for it, or None if this worker writes no summary."""
        if self._writer is None or not self._recorder.has_begun:
            return None
        if not self._has_current_snapshot() and self._saved_step != self._state.step:  # A loop is still open.
            self._take_snapshot(None)
        if self._snapshot is not None and (self._best.unsaved or not self._snapshot.is_written):
            self._write_snapshot()
        self._writer.wait()
        best_path = self._writer.prune(self._recorder.document["id"])
        # Code after the last loop may have changed the weights, say by loading an average.
        final = self._writer.last and self._writer.write_final(*self._stage_weights())
        best = self._best.unsaved or self._best.saved
        return {
            "checkpoint": final and f"{CHECKPOINTS}/{final.name}",
            "best": best and {"checkpoint": best_path and f"{CHECKPOINTS}/{best_path.name}", **best},
        }

    def close(self) -> None:
        """After a failure, the end of the last loop is still written."""
        if self._writer is None:
            return
        with contextlib.closing(self._writer), contextlib.suppress(AbreastError):  # It would hide the first error.
            self.write_pending()
        self._writer = None

    def write_pending(self) -> int:
        """Write the end of the last loop, if that is still due. Returns the step of the latest whole checkpoint."""
        assert self._writer is not None
        if self._snapshot is not None and not self._snapshot.is_written and not self._snapshot.after_break:
            self._write_snapshot()
        self._writer.wait()
        return int(self._writer.last.contents["step"]) if self._writer.last else 0

    def describe_progress(self, next_batch: dict[str, Any] | None, variables: Candidates) -> dict[str, Any]:
        """A checkpoint's contents, apart from the attached objects and the logs."""
        return {
            "run": self._recorder.document["id"],
            "settings": self._recorder.document["settings"],
            **self._state.to_json(),
            "next_batch": next_batch,
            **self._history.to_json(variables),
        }

    def stage(
        self, progress: dict[str, Any], known: Mapping[str, state.Captured], skipped: Container[str] = ()
    ) -> tuple[dict[str, Any], dict[str, StagedFile]]:
        """Returns a checkpoint's contents and files. What is `known` of an object stands in for its present state."""
        objects = self._attached.objects
        wanted = {name: thing for name, thing in objects.items() if name not in skipped}
        captured = {name: known.get(name) or state.capture(name, thing) for name, thing in wanted.items()}
        captured[state.EXTRAS] = state.capture_extras(
            objects, self._attached.index(), self._attached.changed_attributes()
        )
        contents = progress | {
            "shapes": {name: compatibility.shapes(name, thing) for name, thing in objects.items()},
            "state": {name: one.node for name, one in captured.items()},
        }
        return contents, self._stager.stage(captured)

    def write_now(self, progress: dict[str, Any], known: Mapping[str, state.Captured]) -> None:
        """Write a checkpoint without the other workers, and wait for it."""
        self._release_snapshot()
        self._snapshot = _Snapshot(*self.stage(progress, known), deferred={}, is_written=False)
        self.write_pending()

    def _is_due(self) -> bool:
        seconds = time.monotonic() - self._saved_time
        return self._best.unsaved is not None or self._policy.is_due(self._state.step, self._saved_step, seconds)

    def _has_current_snapshot(self) -> bool:
        return self._snapshot is not None and self._snapshot.contents["step"] == self._state.step

    def _stop(self, signal: int) -> None:
        """The run is about to end, by that signal or by an error."""
        if self._writer is not None:
            self._writer.wait()
            if self._writer.last is not None:
                self._notices.once("stop", f"saved step {self._state.step}; run the same command to go on")
        self._comm.all_gather("stopping")  # A launcher ends all workers when one has ended.
        self._signals.stop_if_requested(signal)

    def _take_snapshot(self, next_batch: dict[str, Any] | None) -> _Snapshot | None:
        objects = self._attached.objects
        if not objects or not self._state.step or not self._recorder.has_begun:
            return None
        self._release_snapshot()
        stateful = {name: thing for name, thing in objects.items() if not isinstance(thing, PlainDict)}
        if what := compatibility.find_unattached(stateful, self._guard.live_optimizers()):
            advice = "is not attached, so a resumed run would start it afresh; pass it to run.attach"
            self._notices.once("unattached", f"{what} {advice}")
        sliced = objects.items() if self._sharding.has_slices else ()
        deferred = {name: state.DeferredOptimizer(one) for name, one in sliced if isinstance(one, Optimizer)}
        progress = self.describe_progress(next_batch, self._history.analyze_variables())
        contents, files = self.stage(progress | {"logs": self._recorder.lengths()}, {}, skipped=deferred)
        self._snapshot = _Snapshot(contents, files, deferred, is_written=self._state.step == self._saved_step)
        return self._snapshot

    def _stage_weights(self) -> tuple[dict[str, Any], dict[str, StagedFile]]:
        """Returns the contents and files of a checkpoint that no run can resume from."""
        self._release_snapshot()
        objects = self._attached.objects.items()
        captured = {n: state.capture(n, one) for n, one in objects if isinstance(one, torch.nn.Module | torch.Tensor)}
        nodes = {name: one.node for name, one in captured.items()}
        contents = {"run": self._recorder.document["id"], "step": self._state.step, "state": nodes}
        return contents, self._stager.stage(captured)

    def _release_snapshot(self) -> None:
        """Free the stager's memory. A best value that was logged just before a `break` gets its checkpoint first."""
        assert self._writer is not None
        snapshot, best = self._snapshot, self._best.unsaved
        if snapshot and best and best["step"] == snapshot.contents["step"] != self._state.step:
            self._write_snapshot()
        self._writer.wait()
        self._snapshot = None

    def _write_best_weights(self) -> None:
        assert self._writer is not None
        if self._recorder.has_begun:
            contents, files = self._stage_weights()
            self._writer.submit(contents | self._best.claim(self._state.step), files)
        else:
            self._best.unsaved = None

    def _write_snapshot(self) -> None:
        assert self._writer is not None
        assert self._snapshot is not None
        self._writer.wait()
        snapshot, step = self._snapshot, self._snapshot.contents["step"]
        contents, files = snapshot.contents | self._best.claim(step), snapshot.files
        if snapshot.deferred and (self._sharding.has_slices or not self._has_current_snapshot()):
            del contents["loops"]  # The optimizer's state is not to be had, so no run can resume from this.
        else:
            if late := {name: optimizer.capture(name) for name, optimizer in snapshot.deferred.items()}:
                contents["state"] = contents["state"] | {name: one.node for name, one in late.items()}
                files = files | Stager().stage(late)
            snapshot.is_written = True
            self._saved_step = step
            self._saved_time = time.monotonic()
        self._writer.submit(contents, files)


def describe_batch(loop: LoopState, next_batch: LocalBatch | None) -> dict[str, Any] | None:
    """A resumed run compares this with what it loads first."""
    if next_batch is None:
        return None
    own = next_batch.micro_batches
    return {
        "loop": loop.number,
        "micro_batch": own[0].number if own else -1,
        "digest": next_batch.stream_digest or (digest(own[0].data) if own else ""),
        "choice": next_batch.choice,
    }
