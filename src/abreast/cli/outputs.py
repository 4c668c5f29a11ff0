"""Files and text that a command gives out."""

import json
import os
import signal
import sys
from pathlib import Path

from abreast.errors import UsageError, printable


def require_writable(flag: str, path: Path | None) -> None:
    """Refuse a path at once, and not after minutes of work."""
    if path is not None:
        nearest = next(candidate for candidate in (path, *path.absolute().parents) if os.path.exists(candidate))
        is_right_kind = not path.is_dir() if nearest == path else nearest.is_dir()
        if not is_right_kind or not os.access(nearest, os.W_OK):
            raise UsageError(f"--{flag} {os.fspath(path)!r} cannot be written. Name another file.")


def write(flag: str, path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise UsageError(f"--{flag} {os.fspath(path)!r} cannot be written: {error.strerror}.") from None


def write_json(path: Path | None, document: object) -> None:
    """For --json, if it was given."""
    if path is not None:
        write("json", path, (json.dumps(document, indent=2) + "\n").encode())


def show(text: str) -> None:
    """Print a command's result, with its control characters escaped."""
    print(printable(text).encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))


def stop_as_on_ctrl_c() -> None:
    """Treat SIGTERM and SIGHUP as Ctrl-C, so that the job is ended and the user's files are put back."""
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) is signal.SIG_DFL:
            signal.signal(stop, signal.default_int_handler)
