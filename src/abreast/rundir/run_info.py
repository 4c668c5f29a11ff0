"""What a run is and how far it has come, from its two documents and the ends of its logs."""

import contextlib
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from abreast.errors import UsageError, refuse_newer
from abreast.rundir import formats
from abreast.rundir.checkpoints import CheckpointStore
from abreast.rundir.discovery import is_run
from abreast.rundir.fields import as_amount, as_count, as_list, as_mapping, as_number, as_text
from abreast.rundir.formats import JsonObject
from abreast.rundir.jsonl import LogReader
from abreast.rundir.lock import is_live

UNREADABLE = "unreadable"
_STATES = ("running", "finished", "failed", "interrupted")


class Attempt:
    """One job that trained the run."""

    def __init__(self, entry: JsonObject, live: bool) -> None:
        git = as_mapping(entry.get("git"))
        self.state = _state(entry.get("state"), live)
        self.killed = entry.get("state") in ("running", "interrupted") and entry.get("ended") is None and not live
        self.error = as_text(entry.get("error"))
        self.began = as_amount(entry.get("began"))
        self.ended = as_amount(entry.get("ended"))
        self.from_step = as_count(entry.get("from_step")) or 0
        self.to_step = as_count(entry.get("to_step"))
        self.workers = as_count(entry.get("workers"))
        self.hosts = [as_text(host) for host in as_list(entry.get("hosts"))]
        self.transport = as_text(entry.get("transport"))
        self.command = [as_text(word) for word in as_list(entry.get("command"))]
        self.is_recipe = self.command[:2] == ["abreast", "train"]
        self.directory = as_text(entry.get("directory"))
        self.commit = as_text(git.get("commit"))
        self.dirty = git.get("dirty") is True
        self.versions = as_mapping(entry.get("versions"))
        self.sources = as_mapping(entry.get("sources"))
        self.settings = as_mapping(entry.get("settings"))
        self.config = entry.get("config")
        self.changed = [as_text(change) for change in as_list(entry.get("changed"))]
        self.earlier_runs = as_count(entry.get("earlier_runs")) or 0
        self.different_step = as_count(entry.get("different_step"))


class RunInfo:
    """Reads what can be read, and lists any damage in `problems`. Only a newer format is refused."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.problems: list[str] = []
        # The lock is tested twice, so that a job that starts or ends meanwhile is not taken for a killed one.
        live = is_live(folder)
        run = self._read_document(folder / formats.RUN, required=True)
        live = live or is_live(folder)
        if run and run.get("state") not in _STATES:
            self.problems.append(f"{folder / formats.RUN} is damaged: it has no known state.")
        self.summary = self._read_document(folder / formats.SUMMARY, required=False)  # Empty until it has finished.

        entries = as_list(run.get("attempts"))
        latest = {key: run.get(key) for key in ("settings", "config")}  # Older attempts do not have their own.
        self.attempts = [Attempt(latest | as_mapping(entry), live and entry is entries[-1]) for entry in entries]
        history = LogReader(folder / formats.HISTORY).tail()
        logged = history[-1] if history else {}
        timed = next(reversed(LogReader(folder / formats.TIMING).tail()), {})
        # An earlier attempt may have gone beyond the checkpoint that this one resumed from.
        timed_step = timed.get("step") if timed.get("attempt") == len(self.attempts) - 1 else 0
        reached = [logged.get("step"), timed_step, self.summary.get("steps")]
        if self.attempts:
            reached += [self.last_attempt.from_step, self.last_attempt.to_step]
        times = [as_amount(timed.get("time"))] + [attempt.ended or attempt.began for attempt in self.attempts]

        self.id = as_text(run.get("id", self.summary.get("id")))
        self.name = as_text(run.get("name", self.summary.get("name"))) or os.path.basename(os.path.abspath(folder))
        self.comment = as_text(run.get("comment"))
        self.state = _state(run.get("state"), live)
        self.config = run.get("config", self.summary.get("config"))
        self.settings = as_mapping(run.get("settings"))
        self.fork_path = as_text(as_mapping(run.get("fork")).get("path"))
        self.fork_step = as_count(as_mapping(run.get("fork")).get("step")) or 0
        self.steps = max(as_count(step) or 0 for step in reached)
        self.total_steps = as_count(timed.get("total_steps"))
        self.samples = as_amount(self.summary.get("samples", logged.get("samples")))
        self.tokens = as_amount(self.summary.get("tokens", logged.get("tokens")))
        self.metrics = _last_values([row.get("values") for row in history] + [self.summary.get("metrics")])
        self.updated = max(filter(None, times), default=None) or _modified(folder)

    @property
    def last_attempt(self) -> Attempt:
        return self.attempts[-1] if self.attempts else Attempt({}, live=False)

    def attempt_at(self, step: int) -> Attempt:
        """The attempt that has last done that step."""
        earlier = [attempt for attempt in self.attempts if attempt.from_step < step]
        return earlier[-1] if earlier else next(iter(self.attempts), self.last_attempt)

    @cached_property
    def checkpoints(self) -> tuple[str, JsonObject]:
        """The values of `checkpoint` and `best`, as the summary has or will have them. Either may be empty."""
        if self.summary:
            return as_text(self.summary.get("checkpoint")), as_mapping(self.summary.get("best"))
        last = ""
        for path, contents in CheckpointStore(self.folder / formats.CHECKPOINTS).unverified(self.id):
            name = f"{formats.CHECKPOINTS}/{path.name}"
            last = last or name
            best = as_mapping(contents.get("best"))
            if not best:
                break
            if contents.get("is_best"):
                return last, best | {"checkpoint": name}
        return last, {}

    def _read_document(self, path: Path, *, required: bool) -> JsonObject:
        try:
            document = formats.read_json(path)
        except OSError as error:
            self.problems.append(f"{path} cannot be read: {error.strerror}.")
        except formats.DamageError as error:
            self.problems.append(str(error))
        else:
            if document:
                refuse_newer(document.get("format"), formats.FORMAT, path)
                return document
            if required:
                self.problems.append(f"{path} is {'missing' if document is None else 'empty'}.")
        return {}


def open_run(folder: Path) -> RunInfo:
    """For a command that needs one whole run."""
    if not is_run(folder):
        cause = "is no run's folder" if os.path.exists(folder) else "does not exist"
        raise UsageError(f"{folder} {cause}. Name a folder that was given to abreast.start; `abreast runs` finds them.")
    info = RunInfo(folder)
    if info.state == UNREADABLE or not info.id:
        damage = " ".join(info.problems) or f"{folder / formats.RUN} is damaged: it has no id."
        raise UsageError(f"{damage} Restore it from a copy, or resume the run, which writes a new one.")
    return info


def _state(recorded: object, live: bool) -> str:
    if recorded not in _STATES:
        return UNREADABLE
    return "interrupted" if recorded == "running" and not live else str(recorded)


def _last_values(logged: list[Any]) -> dict[str, float | str]:
    last = {name: value for values in logged for name, value in as_mapping(values).items()}
    scalars = {name: value for name, value in last.items() if isinstance(value, str | int | float)}
    numbers = {name: as_number(value) for name, value in scalars.items()}
    return scalars | {name: number for name, number in numbers.items() if number is not None}


def _modified(folder: Path) -> float | None:
    with contextlib.suppress(OSError):
        return folder.stat().st_mtime
    return None
