"""Undoes what a shortened run does to the user's files, such as replacing their real checkpoints.

Before a worker overwrites, renames or removes a file, it keeps a copy, which is put back after the trial.
Files that it makes once training has begun are removed, or the next run would resume from them.
"""

import contextlib
import fcntl
import functools
import hashlib
import os
import shutil
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from abreast.errors import notify, printable

_CACHES = ("/__pycache__/", "/.cache/", "/torchinductor_", "/.triton/")


class Keeper:
    def __init__(self, trial: Path, is_training: Callable[[], bool]) -> None:
        self._own = os.path.realpath(trial) + os.sep
        self._folder = trial / "kept"
        self._folder.mkdir(exist_ok=True)
        self._is_training = is_training
        self._busy = threading.local()

    def watch(self) -> None:
        import safetensors.torch
        import torch

        removals = dict.fromkeys(("os.remove", "shutil.rmtree"), self._removes)
        handlers: dict[str, Callable[..., None]] = {"open": self._opens, "os.rename": self._renames, **removals}
        sys.addaudithook(lambda event, arguments: event in handlers and handlers[event](*arguments))
        # These two write from native code.
        torch.save = self._before(torch.save, "f")
        safetensors.torch.save_file = self._before(safetensors.torch.save_file, "filename")

    def _before(self, save: Callable[..., Any], name: str) -> Callable[..., Any]:
        @functools.wraps(save)
        def keeping(*args: Any, **kwargs: Any) -> Any:
            self._opens(args[1] if len(args) > 1 else kwargs.get(name), "w", os.O_TRUNC)
            return save(*args, **kwargs)

        return keeping

    def _opens(self, path: Any, _mode: object, flags: int) -> None:
        if flags & (os.O_TRUNC | os.O_EXCL) and isinstance(path, str | bytes | os.PathLike):
            self._keep(os.path.realpath(os.fsdecode(path)))

    def _removes(self, path: Any, folder: int | None) -> None:
        if folder in (None, -1):  # Else it is part of an rmtree, which has been seen as a whole.
            self._keep_tree(path)

    def _renames(self, source: Any, target: Any, *_: object) -> None:
        for below in self._keep_tree(source):
            self._keep_tree(os.path.join(os.fsdecode(target), below) if below else target)

    def _keep_tree(self, path: Any) -> list[str]:
        """Returns the files below it, or for a file an empty name."""
        parent, name = os.path.split(os.path.abspath(os.fsdecode(path)))
        if os.path.islink(root := os.path.join(os.path.realpath(parent), name)) or not os.path.isdir(root):
            self._keep(root)
            return [""]
        files = [file for file in Path(root).rglob("*") if file.is_symlink() or not file.is_dir()]
        for file in files:
            self._keep(os.fspath(file))
        return [os.fspath(file.relative_to(root)) for file in files]

    def _keep(self, path: str) -> None:
        """A failure here, as of a full disk, stops the script's own operation."""
        if getattr(self._busy, "is_set", False) or path.startswith((self._own, "/dev/", "/proc/")):
            return
        entry = self._folder / hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
        if any(cache in path for cache in _CACHES) or entry.with_suffix(".name").exists():
            return
        self._busy.is_set = True
        try:
            with open(self._folder / "lock", "a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if entry.with_suffix(".name").exists():
                    return
                if os.path.islink(path) or os.path.isfile(path):
                    shutil.copy2(path, entry.with_suffix(".copy"), follow_symlinks=False)
                elif os.path.lexists(path) or not self._is_training():
                    return
                entry.with_suffix(".draft").write_bytes(os.fsencode(path))
                entry.with_suffix(".draft").replace(entry.with_suffix(".name"))
        finally:
            self._busy.is_set = False


def restore(trial: Path) -> bool:
    """Once the trial's processes have ended. Returns whether all is as it was; if not, the folder has to stay."""
    is_whole = True
    for name in (trial / "kept").glob("*.name"):
        path, copy = Path(os.fsdecode(name.read_bytes())), name.with_suffix(".copy")
        try:
            with contextlib.suppress(FileNotFoundError):
                if not os.path.lexists(copy) or copy.is_symlink() or path.is_symlink():
                    path.unlink()
            if os.path.lexists(copy):
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(copy, path, follow_symlinks=False)
        except OSError as error:
            notify(printable(f"{path} could not be put back as it was ({error.strerror}); any copy of it is {copy}"))
            is_whole = False
    return is_whole
