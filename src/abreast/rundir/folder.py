"""A run's folder: its lock, and the two documents that say what the run is and how it ended."""

import contextlib
import json
import os
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from abreast.errors import UsageError, cannot_write, notify
from abreast.rundir import formats
from abreast.rundir.lock import FolderLock


class RunFolder:
    """A folder that this process has locked in order to train in it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.lock = FolderLock(self.path)
        except OSError as error:
            reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise UsageError(f"The run cannot be written to {path}: {reason}. Choose another folder.") from None

    def read_run(self) -> dict[str, Any] | None:
        """Return run.json, or None if it is missing, damaged or another tool's."""
        formats.read_document(self.path / formats.SUMMARY)  # A summary of a newer format is refused too.
        run = formats.read_document(self.path / formats.RUN)
        types = {"id": str, "state": str, "settings": dict, "attempts": list}
        return run if all(isinstance(run.get(key), expected) for key, expected in types.items()) else None

    def set_run_aside(self, *, has_checkpoints: bool) -> None:
        """Move away all that a new run would overwrite. run.json goes last, so that a kill leaves the run known."""
        names = [formats.SUMMARY, formats.HISTORY, formats.LAYERS, formats.TIMING, formats.DIGESTS, formats.RUN]
        if has_checkpoints or (self.path / formats.RUN).exists():
            names = [formats.CHECKPOINTS, formats.EVENTS, *names]
        self.set_aside("an earlier run", *names)

    def remove_summary(self, run_id: str) -> None:
        """Delete this run's summary. Any other file of that name is set aside."""
        path = self.path / formats.SUMMARY
        with contextlib.suppress(FileNotFoundError, formats.DamageError):
            if (formats.read_json(path) or {}).get("id") == run_id:
                path.unlink()
        self.set_aside(f"another {formats.SUMMARY}", formats.SUMMARY)

    def set_aside(self, what: str, *names: str) -> None:
        """Move the named files, if any exist, into a new folder `earlier-N`, and tell the user."""
        if found := [self.path / name for name in names if (self.path / name).exists()]:
            candidates = (self.path / f"earlier-{number}" for number in count(1))
            aside = next(path for path in candidates if not path.exists())
            aside.mkdir()
            for path in found:
                path.rename(aside / path.name)
            notify(f"the folder held {what}, which is now in {aside}")

    def write(self, name: str, document: Mapping[str, Any]) -> None:
        self.lock.require_held(look_again=True)
        draft = self.path / f".{name}.draft"
        try:
            with open(draft, "w", encoding="utf-8") as file:
                file.write(json.dumps(formats.plain({"format": formats.FORMAT, **document}), indent=2) + "\n")
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.path / name)
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise cannot_write(self.path / name, error) from error

    def close(self) -> None:
        self.lock.release()
