"""Opens a run's folder, and ties together what is kept in it: the journal, the saver and a resumption."""

import contextlib
import os
import socket
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from abreast import interrupts
from abreast.checkpoint import outline, state
from abreast.checkpoint.shelf import Checkpoint, Shelf
from abreast.checkpoint.snapshot import require_storable
from abreast.context import Context
from abreast.errors import AbreastError, UsageError, cannot_write, printable
from abreast.resuming import Resumption
from abreast.saving import Policy, Saver
from abreast.tracking import formats
from abreast.tracking.folder import Folder
from abreast.tracking.journal import Journal
from abreast.tracking.progress import Progress
from abreast.tracking.tracker import Tracker, Trackers

RESUME_CHOICES = ("auto", "force", "never")

_BEHIND = (
    "the script ended before it came to its checkpoint's loop, so nothing was changed. If a test of run.step has "
    "skipped calls of run.batches, count them with range instead"
)
_LAP_SECONDS = 1.0
_LONGEST_LAP_SHARE = 0.002


@dataclass(frozen=True)
class Wishes:
    """What `start` was asked to keep. Rank 0's count."""

    folder: str | os.PathLike[str] | None
    name: str | None
    comment: str
    config: object
    resume: str
    policy: Policy
    trackers: Sequence[Tracker]
    progress: bool


class Record:
    """Every worker has one, and calls it alike. Only rank 0's has files."""

    def __init__(self, context: Context, settings: dict[str, Any]) -> None:
        self.resumption: Resumption | None = None
        """Until the script has caught up."""
        self.progress: Progress | None = None
        self._context = context
        self._settings = settings
        self._has_folder = self._was_finished = False
        self._folder: Folder | None = None
        self._journal: Journal | None = None
        self._shelf: Shelf | None = None
        self._saver: Saver | None = None
        self._begin_from: Checkpoint | None = None
        self._began = self._lap_time = time.monotonic()
        self._lap_samples = 0
        self._total_steps: int | None = None

    def open(self, wishes: Wishes) -> None:
        context = self._context
        self._hosts = context.transport.exchange("abreast.start", socket.gethostname())
        found: Any = None
        try:
            found = self._open_files(wishes) if context.transport.rank == 0 else None
        except AbreastError as error:
            found = error
        if isinstance(found := context.transport.exchange_objects("abreast.start", found)[0], AbreastError):
            raise found
        self._has_folder, self._was_finished, checkpoint, terms = found
        if self._has_folder:
            context.interrupts.install()
        if checkpoint is None:
            self.begin()
            return
        self.resumption, self._begin_from = Resumption(context, checkpoint, **terms), checkpoint
        self.resumption.check_settings(self._settings)
        where = f"the run in {checkpoint.path.parent.parent}"
        finished = f"{where} is finished, at step {context.step}, and goes on only if more is asked for"
        context.notices.once("resume", finished if self._was_finished else f"resuming {where} from step {context.step}")

    def _open_files(self, wishes: Wishes) -> tuple[bool, bool, Checkpoint | None, dict[str, bool]]:
        trackers, config = Trackers(wishes.trackers), formats.plain(wishes.config)
        self.progress = Progress() if wishes.progress else None
        earlier, checkpoint, name = None, None, wishes.name or ""
        if wishes.folder is not None:
            self._folder = folder = Folder(wishes.folder)
            self._shelf = Shelf(folder.path / formats.CHECKPOINTS)
            try:
                earlier, checkpoint = self._find_earlier(folder, self._shelf, wishes.resume, config)
            except OSError as error:
                raise UsageError(
                    f"The run in {folder.path} cannot be opened: {error}. Mend that, and start again."
                ) from None
            name = name or (earlier or {}).get("name") or folder.path.name
        fresh = {"id": os.environ.get("RUN_UUID") or str(uuid.uuid4()), "name": name, "comment": "", "state": ""}
        document: dict[str, Any] = fresh | {"config": None, "settings": {}, "attempts": []} | (earlier or {})
        if checkpoint and (changes := outline.differences(_flat(document["config"]), _flat(config))):
            self._context.notices.once("config", printable(f"the config has changed: {changes}"))
        document |= {"name": name, "comment": wishes.comment or document["comment"]}
        self._journal = Journal(self._folder, document | {"config": config, "settings": self._settings}, trackers)
        if self._shelf is not None:
            self._saver = Saver(self._context, self._journal, self._shelf, wishes.policy)
            if checkpoint:
                self._saver.continue_from(checkpoint)
        extends = checkpoint is not None and self._journal.has_finished_at(checkpoint.contents["step"])
        terms = {"forced": wishes.resume == "force", "extends": extends}
        return self._folder is not None, document["state"] == "finished", checkpoint, terms

    def _find_earlier(
        self, folder: Folder, shelf: Shelf, resume: str, config: Any
    ) -> tuple[dict[str, Any] | None, Checkpoint | None]:
        earlier = None if resume == "never" else folder.read_run()
        checkpoint = None if resume == "never" else shelf.newest(earlier["id"] if earlier else None)
        if checkpoint is not None and earlier is None:
            folder.set_aside(f"a damaged {formats.RUN}", formats.RUN)
            earlier = {"id": checkpoint.contents["run"], "config": config}
        # An attempt that ended before its first checkpoint is simply made again.
        same = earlier and (earlier.get("config"), earlier.get("settings")) == (config, self._settings)
        if checkpoint is None and not (earlier and same and earlier["state"] != "finished" and not shelf.has_damage):
            folder.set_run_aside(has_checkpoints=not shelf.is_empty)
            earlier = None
        return earlier, checkpoint

    def begin(self) -> None:
        """The run is going to train. Up to here, its folder has stayed as it was."""
        self._was_finished, self._lap_samples = False, self._context.totals.samples
        if self._journal is None or self._journal.has_begun:
            return
        if self._shelf is not None:
            try:
                self._shelf.tidy()
            except OSError as error:
                raise cannot_write(self._shelf.path, error) from error
        transport = self._context.transport
        placement = {"workers": transport.workers, "hosts": self._hosts, "transport": transport.name}
        saved: dict[str, Any] = self._begin_from.contents if self._begin_from else {"step": 0, "logs": {}}
        self._journal.begin(saved["step"], saved["logs"], placement)

    def attach(self, objects: Mapping[str, Any]) -> None:
        if not self._has_folder:
            return
        for name, thing in objects.items():
            require_storable(state.capture(name, thing)[1])  # Now, and not after hours of training.
            made = {"design": outline.design(name, thing), "options": outline.options(name, thing)}
            self._context.outlines.setdefault(name, []).append(made)
        if self.resumption is not None:
            self.resumption.attach(objects)

    @property
    def keeps_checkpoints(self) -> bool:
        return self._has_folder

    def arrive(self, *, trains: bool) -> None:
        """At the checkpoint's place, or at a batch that is about to be trained on."""
        if self.resumption is not None:
            self.resumption.arrive()
            self.resumption = None
        if self._begin_from is not None and (trains or not self._was_finished):
            self.begin()
            self._begin_from = None

    def log(self, values: dict[str, float | str]) -> None:
        context = self._context
        if self.resumption is not None:  # It is in the history already.
            return
        context.totals.metrics.update(values)
        if self._journal is not None:
            self._journal.log(context.step, context.totals, values)
        if self._saver is not None:
            self._saver.note_logged(values)
        if self.progress is not None:
            self.progress.show(values)

    def after_batch(self, total_steps: int | None, *, last: bool = False) -> None:
        context, self._total_steps = self._context, total_steps
        if self._journal is None:
            return
        if context.layer_statistics is not None:
            self._journal.log_layers(context.step, context.layer_statistics)
            context.layer_statistics = None
        now = time.monotonic()
        due = now - self._lap_time >= max(_LAP_SECONDS, (now - self._began) * _LONGEST_LAP_SHARE)
        if (due or last) and (lap := context.stopwatch.lap()):
            self._journal.log_time(context.step, total_steps, context.totals.samples - self._lap_samples, lap)
            self._lap_time, self._lap_samples = now, context.totals.samples
            if self.progress is not None:
                self.progress.note_lap(lap)

    def at_boundary(self, *, ends_loop: bool, next_batch: Callable[[], Any] = lambda: None) -> None:
        """Between two batches, where the state is whole. All workers act on the same signal."""
        context = self._context
        signal, context.interrupts.agreed = context.interrupts.agreed, 0
        if self._saver is not None:
            self._saver.at_boundary(asked=bool(signal), ends_loop=ends_loop, next_batch=next_batch)
        if signal in interrupts.STOPS:
            if self._saver is not None:
                self._saver.wait()
                if self._saver.last is not None:
                    context.notices.once("stop", f"saved step {context.step}; run the same command to go on")
            # A launcher ends all workers when one has ended.
            context.transport.exchange("stopping")
            context.interrupts.obey(signal)

    def note_loop_left(self) -> None:
        if self._saver is not None:
            self._saver.take_after_break()

    def explain(self, error: Exception) -> None:
        if isinstance(error, NameError | ZeroDivisionError | IndexError) and self._begin_from is not None:
            error.add_note(
                "abreast has resumed this run, so loops that were already done gave no batches, and have not set "
                "their variables. run.metrics has the last logged values."
            )

    def finish(self, batching: Mapping[str, int]) -> None:
        context = self._context
        context.interrupts.is_closing = True
        if self.resumption is not None and not self._was_finished:
            if len(context.itinerary.legs) > self.resumption.loop:  # It has asked that loop for no more batches.
                self.arrive(trains=False)
            else:
                context.notices.once("behind", _BEHIND)
        if self._saver is not None and self._journal is not None and self._journal.has_begun:
            self.after_batch(self._total_steps, last=True)
            self._journal.summarize({**self._results(self._saver), **batching})
        self.close(None)
        if self._has_folder:
            context.transport.exchange("the end of the run")  # From here on, every worker can read the files.

    def _results(self, saver: Saver) -> dict[str, Any]:
        context, path = self._context, saver.finish()
        best_path = saver.best_path and f"{formats.CHECKPOINTS}/{saver.best_path.name}"
        return {
            "steps": context.step,
            "samples": context.totals.samples,
            "tokens": context.totals.tokens,
            "seconds": time.monotonic() - self._began,
            "workers": context.transport.workers,
            "transport": context.transport.name,
            "weights_sha256": context.attached.weights_sha256(),
            "metrics": context.totals.metrics,
            "checkpoint": path and f"{formats.CHECKPOINTS}/{path.name}",
            "best": saver.best and {"checkpoint": best_path, **saver.best},
        }

    def close(self, error: BaseException | None) -> None:
        self._context.interrupts.is_closing = True
        saver, journal, folder = self._saver, self._journal, self._folder
        self._saver = self._journal = self._folder = None
        with contextlib.ExitStack() as steps:
            if folder is not None:
                steps.callback(folder.close)
            if journal is not None:
                steps.callback(journal.end, self._context.step, error)
            if self.progress is not None:
                steps.callback(self.progress.close)
            if saver is not None:
                steps.callback(saver.close)
                with contextlib.suppress(AbreastError):  # It would hide the first error.
                    saver.rescue()


def _flat(config: Any, prefix: str = "") -> dict[str, str]:
    if not isinstance(config, dict):
        return {prefix.rstrip(".") or "it": repr(config)[:80]}
    return {name: text for key, value in config.items() for name, text in _flat(value, f"{prefix}{key}.").items()}
