"""Python source as two streams of UTF-8 bytes: one to train on, and one held out."""

import hashlib
import os
import sysconfig
import tokenize
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

import abreast

MAX_BYTES = 1 << 30
_HELD_OUT_SHARE = 20
_NOT_SOURCE = {".git", "__pycache__", "site-packages", "dist-packages"}
_STANDARD_TESTS = {"test", "tests", "idle_test"}


class Corpus(NamedTuple):
    train: bytes
    held_out: bytes
    files: int
    skipped: int


def read(root: Path | None) -> Corpus:
    """Files are ordered and split by their content's hash, so names, copies and listing order do not matter."""
    folder = Path(sysconfig.get_path("stdlib")) if root is None else root.expanduser()
    if not folder.is_dir():
        raise abreast.UsageError(f"{folder} is not a folder. Pass --data a folder that holds Python files.")
    paths = list(_python_files(folder, _NOT_SOURCE | (_STANDARD_TESTS if root is None else set())))
    if sum(path.stat().st_size for path in paths) > MAX_BYTES:
        raise abreast.UsageError(f"{folder} holds more than the limit of {MAX_BYTES >> 30} GiB of source. Pass a part.")
    texts = [text for path in paths if (text := _source(path))]
    distinct = sorted(set(texts), key=lambda text: hashlib.sha256(text).digest())
    if len(distinct) < 2:
        raise abreast.UsageError(
            f"{folder} has too few usable .py files ({len(distinct)}). "
            "Pass --data a folder with at least two: one to train on, and one to hold out."
        )
    held_out = max(1, len(distinct) // _HELD_OUT_SHARE)
    return Corpus(
        b"".join(distinct[held_out:]), b"".join(distinct[:held_out]), len(distinct), len(paths) - len(distinct)
    )


def windows(text: bytes, length: int) -> torch.Tensor:
    """Rows of `length + 1` bytes, in which each byte but the first is a target once."""
    if len(text) < 2:
        raise abreast.UsageError("There is too little source to learn from. Pass --data a larger folder.")
    length = min(length, len(text) - 1)
    return torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, length + 1, length)


def _python_files(folder: Path, left_out: set[str]) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [
            name for name in folders if name not in left_out and not os.path.exists(f"{parent}/{name}/pyvenv.cfg")
        ]
        yield from (path for name in names if name.endswith(".py") and os.path.isfile(path := Path(parent, name)))


def _source(path: Path) -> bytes:
    """As Python itself would read it. Nothing, for a file that is blank, binary or unreadable."""
    try:
        with tokenize.open(path) as file:
            text = file.read()
        return b"" if "\0" in text or not text.strip() else text.removesuffix("\n").encode() + b"\n"
    except (OSError, SyntaxError, UnicodeError, LookupError):
        return b""
