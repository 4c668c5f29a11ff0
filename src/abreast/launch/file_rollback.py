"""Undoes what a trial run does to the user's files, such as replacing their real checkpoints.

Before a worker overwrites, renames or removes a file, it makes a backup, which `restore` puts back after the trial.
Files that it creates once training has begun are removed, since the next run would otherwise resume from them.
For each file, the backup folder has its path in HASH.name and any earlier contents in HASH.copy. A folder that
the script has made is noted in HASH.folder.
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
from typing import Any, NamedTuple

from abreast.errors import notify

_CACHE_FOLDERS = ("/__pycache__/", "/.cache/", "/torchinductor_", "/.triton/")


def is_user_file(path: str) -> bool:
    """Returns False for devices and for the caches of libraries."""
    return not path.startswith(("/dev/", "/proc/")) and not any(part in path for part in _CACHE_FOLDERS)


def hook_native_saves(on_save: Callable[[Any], None]) -> None:
    """Calls `on_save` with the path or file before a save from native code, which no audit hook would see."""
    import safetensors.torch
    import torch

    def hooked(save: Callable[..., Any], name: str) -> Callable[..., Any]:
        @functools.wraps(save)
        def save_and_notify(*args: Any, **kwargs: Any) -> Any:
            on_save(args[1] if len(args) > 1 else kwargs.get(name))
            return save(*args, **kwargs)

        return save_and_notify

    torch.save = hooked(torch.save, "f")
    safetensors.torch.save_file = hooked(safetensors.torch.save_file, "filename")


class FileBackup:
    def __init__(self, trial: Path, is_training: Callable[[], bool], protected: str | None = None) -> None:
        """In the folder `protected`, every change is undone: appending too, and files that are made early."""
        self._protected = (os.path.join(os.path.realpath(protected), ""),) if protected else ()
        self._trial_prefix = os.path.realpath(trial) + os.sep
        self._folder = trial / "kept"
        self._folder.mkdir(exist_ok=True)
        self._is_training = is_training
        self._busy = threading.local()

    def install(self) -> None:
        sys.addaudithook(self._on_audit_event)
        hook_native_saves(lambda path: self._on_open(path, "w", os.O_TRUNC))

    def _on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            self._on_open(*arguments)
        elif event in ("os.remove", "shutil.rmtree"):
            path, folder_descriptor = arguments
            if folder_descriptor in (None, -1):  # Otherwise it is part of an rmtree, which was backed up as a whole.
                self._back_up_tree(path)
        elif event == "os.mkdir" and arguments[2] in (None, -1):
            self._note_new_folder(os.path.realpath(os.fsdecode(arguments[0])))
        elif event == "os.rename":
            source, target = arguments[:2]
            for relative in self._back_up_tree(source):
                self._back_up_tree(os.path.join(os.fsdecode(target), relative) if relative else target)

    def _on_open(self, path: Any, _mode: object, flags: int) -> None:
        if flags & (os.O_TRUNC | os.O_CREAT | os.O_WRONLY | os.O_RDWR) and isinstance(path, str | bytes | os.PathLike):
            path = os.path.realpath(os.fsdecode(path))
            is_made = flags & os.O_CREAT and not os.path.lexists(path)
            if flags & (os.O_TRUNC | os.O_EXCL) or is_made or path.startswith(self._protected):
                self.back_up(path)

    def _note_new_folder(self, path: str) -> None:
        """All that comes to lie in it is new, even if native code writes it unseen."""
        if not os.path.lexists(path) and not path.startswith(self._trial_prefix) and is_user_file(path + os.sep):
            is_removed = self._is_training() or path.startswith(self._protected)
            with open(self._entry(path).with_suffix(".folder"), "ab") as file:
                file.write(os.fsencode(path) + b"\0" if is_removed else b"")

    def _entry(self, path: str | Path) -> Path:
        return self._folder / hashlib.sha256(os.fsencode(path)).hexdigest()[:32]

    def _back_up_tree(self, path: Any) -> list[str]:
        """Returns the relative paths of the files in a folder, or one empty path for a single file."""
        parent, name = os.path.split(os.path.abspath(os.fsdecode(path)))
        root = os.path.join(os.path.realpath(parent), name)
        if os.path.islink(root) or not os.path.isdir(root):
            self.back_up(root)
            return [""]
        files = [file for file in Path(root).rglob("*") if file.is_symlink() or not file.is_dir()]
        for file in files:
            self.back_up(os.fspath(file))
        return [os.fspath(file.relative_to(root)) for file in files]

    def back_up(self, path: str) -> None:
        """An error here, such as a full disk, stops the script's own operation, so that no file is lost."""
        if getattr(self._busy, "is_set", False) or path.startswith(self._trial_prefix) or not is_user_file(path):
            return
        entry = self._entry(path)
        if entry.with_suffix(".name").exists():
            return
        self._busy.is_set = True
        try:
            with open(self._folder / "lock", "a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if entry.with_suffix(".name").exists():
                    return
                is_new = entry.with_suffix(".new").exists() or not os.path.lexists(path)
                is_new = is_new or any(self._entry(one).with_suffix(".folder").exists() for one in Path(path).parents)
                # A download, say, stays unless training rewrites it.
                if is_new and not self._is_training() and not path.startswith(self._protected):
                    entry.with_suffix(".new").touch()
                    return
                if not is_new:
                    if not os.path.islink(path) and not os.path.isfile(path):
                        return
                    shutil.copy2(path, entry.with_suffix(".copy"), follow_symlinks=False)
                entry.with_suffix(".draft").write_bytes(os.fsencode(path))
                entry.with_suffix(".draft").replace(entry.with_suffix(".name"))
        finally:
            self._busy.is_set = False


class RollbackResult(NamedTuple):
    restored: list[Path]
    removed: list[Path]
    is_complete: bool  # If False, the trial's folder still holds backups and must not be removed.


def restore(trial: Path, *, keep_new: bool = False) -> RollbackResult:
    """Puts the user's files back. Call it once the trial's processes have ended."""
    restored = []
    is_complete = True
    for copy in (name.with_suffix(".copy") for name in (trial / "kept").glob("*.name")):
        if not os.path.lexists(copy):
            continue
        path = Path(os.fsdecode(copy.with_suffix(".name").read_bytes()))
        try:
            if copy.is_symlink() or path.is_symlink():
                path.unlink(missing_ok=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(copy, path, follow_symlinks=False)
            restored.append(path)
        except OSError as error:
            notify(f"{path} could not be put back as it was ({error.strerror}); any copy of it is {copy}")
            is_complete = False
    return RollbackResult(sorted(restored), [] if keep_new else remove_new(trial), is_complete)


def remove_new(trial: Path, backup: FileBackup | None = None) -> list[Path]:
    """Removes the files that a trial has made. With a later trial's `backup`, they are back once that has ended."""
    names = (trial / "kept").glob("*.name")
    paths = {Path(os.fsdecode(name.read_bytes())) for name in names if not os.path.lexists(name.with_suffix(".copy"))}
    notes = {note.read_bytes().partition(b"\0")[0]: note for note in (trial / "kept").glob("*.folder")}
    folders = {Path(os.fsdecode(name)): note.stat().st_mtime_ns for name, note in notes.items() if name}
    for folder, made in folders.items():
        with contextlib.suppress(OSError):  # Native code writes unseen. An older file was moved there, and stays.
            paths |= {path for path in folder.iterdir() if not path.is_dir() and path.lstat().st_mtime_ns >= made}
    removed = []
    for path in sorted(filter(os.path.lexists, paths)):
        try:
            if backup:
                backup.back_up(os.fspath(path))
            path.unlink()
            removed.append(path)
        except OSError as error:
            notify(f"{path}, which the script has made, could not be removed ({error.strerror})")
    for folder in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):
            folder.rmdir()
    return removed
