"""Turns a script's run into a replay, from inside its workers. The launcher calls `install` before the script."""

import math
import multiprocessing
import os
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from abreast.engine import GradientPass, Outcome
from abreast.errors import notify
from abreast.launch.file_rollback import FileBackup
from abreast.replay import debugger
from abreast.replay.findings import Findings
from abreast.replay.inspection import PassInspector
from abreast.replay.request import ReplayProbeConfig
from abreast.replay.verification import Verifier
from abreast.rundir import formats
from abreast.rundir.checkpoints import CheckpointStore
from abreast.rundir.digests import StepDigest
from abreast.rundir.run_info import RunInfo
from abreast.tracking import provenance
from abreast.training.observers import Instrument, set_instrument
from abreast.training.options import Options

_PROGRESS_SECONDS = 30


def install() -> None:
    config = ReplayProbeConfig.from_environment()
    probe = ReplayProbe(config)
    FileBackup(config.folder, lambda: probe.has_begun, protected=config.run).install()
    if multiprocessing.parent_process() is None:
        set_instrument(probe)


class ReplayProbe(Instrument):
    """No run of the script writes a folder. The one that is replayed begins at the checkpoint, as a fork would."""

    def __init__(self, config: ReplayProbeConfig) -> None:
        self._config = config
        self._info = RunInfo(Path(config.run))
        self._attempt = self._info.attempt_at(config.step)
        self._earlier_runs = 0
        self._findings = Findings()
        self._inspector: PassInspector | None = None
        self._passes = 0
        self._told = time.monotonic()

    @property
    def has_begun(self) -> bool:
        return self._findings.last_step is not None

    def configure(self, options: Options) -> Options:
        if self._attempt.settings.get("device") == "cpu":
            os.environ.setdefault("ABREAST_DEVICE", "cpu")
        folder = options.folder
        self.replays = not self.has_begun and self._is_the_run(folder.path)
        self._earlier_runs += 1
        if self.replays:
            # With "force", a changed seed or data set is reported as a mismatch, and not refused.
            folder = replace(folder, fork=self._config.checkpoint or folder.fork, resume="force")
        elif folder.path is not None and not CheckpointStore(Path(folder.path) / formats.CHECKPOINTS).is_empty:
            folder = replace(folder, fork=folder.path)  # That run need not be trained again.
        return replace(options, folder=replace(folder, path=None), trackers=(), progress=False, transport="auto")

    def _is_the_run(self, path: str | os.PathLike[str] | None) -> bool:
        """A script may make several runs, and the folder may have been copied from elsewhere."""
        has_its_name = path is not None and Path(path).name in (self._info.name, self._info.folder.name)
        is_same_script = [Path(word).name for word in self._attempt.command[:1]] == [Path(sys.argv[0]).name]
        return has_its_name or not is_same_script or self._earlier_runs >= self._attempt.earlier_runs

    def on_replay_start(self, rank: int, attempt: dict[str, Any]) -> None:
        self._rank = rank
        self._verifier = Verifier(self._info, self._config.step, attempt | provenance.gather())
        self._findings = Findings(last_step=0, verdict=self._verifier.verdict)
        self._save()

    def on_pass_start(self, step: int, gradients: GradientPass) -> None:
        if not self.replays or step != self._config.step - 1:
            return
        self._inspector = PassInspector(gradients, self._passes)
        self._passes += 1
        if self._config.pdb and self._passes == 1:
            notify(
                f"this is the first micro-batch of step {self._config.step}. To stop in the one with sample 7, "
                "type `break LINE, 7 in batch.indices` and `continue`"
            )
            debugger.stop_at_next_line(self._quit)

    def on_pass_end(self, step: int, outcome: Outcome) -> None:
        if self._inspector is not None:
            self._findings.micro_batches += self._inspector.finish(outcome.means.get("loss", math.nan))
            self._inspector = None
            self._save()

    def on_digest(self, step: int, digest: StepDigest, smoothed_loss: float | None) -> None:
        self._findings.last_step = step
        if self._rank == 0 and step <= self._config.step:
            self._verifier.check(step, digest, smoothed_loss)
            self._tell_progress(step)
        if step >= self._config.step:
            self._end()

    def on_run_end(self, step: int) -> None:
        if self.replays:
            self._findings.last_step = step
            self._end()

    def _tell_progress(self, step: int) -> None:
        if time.monotonic() - self._told > _PROGRESS_SECONDS:
            self._told = time.monotonic()
            different = self._findings.verdict.first_different_step
            remark = "" if different is None else f"; the bits have not matched since step {different:,}"
            notify(f"at step {step:,}, with {self._config.step - step:,} to go{remark}")

    def _save(self) -> None:
        self._findings.write(self._config.result_file(self._rank))

    def _quit(self) -> NoReturn:
        self._findings.has_quit = True
        self._end()

    def _end(self) -> NoReturn:
        """The command ends the job once all workers are here, so the rest of the script never runs."""
        self._save()
        self._config.done_marker(self._rank).touch()
        while True:
            signal.pause()
