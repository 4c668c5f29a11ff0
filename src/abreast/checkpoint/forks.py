"""`start(fork=...)`: a new run that begins at a checkpoint of another, its *parent*. The parent is only read."""

import contextlib
import os
import shutil
from os.path import isfile
from pathlib import Path
from typing import Any, NamedTuple

from abreast.errors import UsageError
from abreast.rundir import formats
from abreast.rundir.checkpoints import MANIFEST, Checkpoint, CheckpointStore, open_verified
from abreast.rundir.folder import RunFolder
from abreast.rundir.logs import LogLengths


class Parent(NamedTuple):
    given_path: str
    checkpoint: Checkpoint
    run: dict[str, Any]
    """Its run.json, or nothing if the checkpoint was copied by itself."""

    def to_json(self) -> dict[str, Any]:
        contents = self.checkpoint.contents
        return {"path": self.given_path, "run": contents["run"], "step": contents["step"]}


def check_folder(path: str | None, fork: str | None) -> None:
    """Refuse a folder in which a run would damage a checkpoint, or the parent."""
    if path is None:
        return
    folder = _resolve(path)
    holds_checkpoints = folder.name == formats.CHECKPOINTS and isfile(folder.parent / formats.RUN)
    if (holds_checkpoints or isfile(folder / MANIFEST)) and not isfile(folder / formats.RUN):
        run = folder.parent if holds_checkpoints else folder.parent.parent
        raise UsageError(
            f"{path} holds checkpoints, and is no run's folder. To resume that run, pass {run}. To begin a new run "
            f"from one checkpoint, pass a new folder and name the checkpoint with fork= (--fork for a recipe)."
        )
    if fork is not None and folder in (_resolve(fork), *_resolve(fork).parents[:2]) and isfile(folder / formats.RUN):
        raise UsageError(
            f"fork is {fork}, which belongs to the run in {path} itself. Give the fork a folder of its own, or go on "
            'in this one with resume="adapt".'
        )


def parent_to_start_from(fork: str, folder: RunFolder | None, resume: str) -> Parent | None:
    """Returns None if the fork has a checkpoint of its own by now, so that the same command resumes it."""
    assert folder is not None
    run = {} if resume == "never" else folder.read_run() or {}
    if not run or next(CheckpointStore(folder.path / formats.CHECKPOINTS).unverified(run["id"]), None) is None:
        return open_parent(fork)
    # The parent may have been removed since, or moved.
    origin = run.get("fork")
    if origin and (origin["path"] == str(_resolve(fork)) or _is_same(origin, open_parent(fork).to_json())):
        return None
    raise UsageError(
        f"{folder.path} holds a run that was not forked from {fork}. Choose a new folder, or leave out fork to resume "
        'that run. With resume="never", it is moved aside.'
    )


def open_parent(fork: str) -> Parent:
    path = _resolve(fork)
    try:
        is_checkpoint = (path / MANIFEST).is_file()
        run = formats.read_document((path.parent.parent if is_checkpoint else path) / formats.RUN)
        store = CheckpointStore(path / formats.CHECKPOINTS)
        checkpoint = open_verified(path) if is_checkpoint else store.newest(run.get("id"))
    except (formats.DamageError, OSError) as error:
        raise UsageError(f"fork is {fork}, which cannot be read: {error}. Name another checkpoint.") from None
    if checkpoint is None:
        raise UsageError(f"fork is {fork}, which holds no checkpoint. Name a run's folder, or one of its checkpoints.")
    if not checkpoint.is_resumable:
        raise UsageError(
            f"fork is {fork}, which has only weights. Name one of that run's other checkpoints, or start from the "
            f'weights alone with model.load_state_dict(abreast.load(path)["model"]) before run.attach.'
        )
    return Parent(str(path), checkpoint, run if run.get("id") == checkpoint.contents["run"] else {})


def copy_logs(checkpoint: Checkpoint, folder: Path, lengths: LogLengths) -> LogLengths:
    """Give the fork its parent's history, where that is at hand. Returns the lengths that the copies are cut to."""
    parent, copied = checkpoint.path.parent.parent, {}
    if formats.read_document(parent / formats.RUN).get("id") == checkpoint.contents["run"]:
        for key, name in [("history", formats.HISTORY), ("layers", formats.LAYERS)]:
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(parent / name, folder / name)
                copied[key] = lengths.get(key, 0)
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(parent / formats.DIGESTS, folder / formats.DIGESTS)
    return copied


def _is_same(origin: dict[str, Any], other: dict[str, Any]) -> bool:
    return (origin["run"], origin["step"]) == (other["run"], other["step"])


def _resolve(path: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))
