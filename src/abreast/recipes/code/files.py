"""Finds Python source, and reads it as people save it."""

import codecs
import os
import stat
import tokenize
from collections.abc import Iterator, Sequence
from pathlib import Path

MAX_FILE_BYTES = 32 << 20
_SUFFIXES = (".py", ".pyi", ".pyw")
_NOT_SOURCE = {".git", ".hg", ".ipynb_checkpoints", "__pycache__", "node_modules", "site-packages", "dist-packages"}
_SIGNS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
_WIDE_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class UnusableError(Exception):
    """Its message is the kind of file: binary, empty, oversized or unreadable."""


def find(roots: Sequence[Path], left_out: Sequence[str] = ()) -> Iterator[str]:
    """A root that is a file counts under any name. So does a folder that cannot be listed, to be found unreadable."""
    unwanted, entered = {*_NOT_SOURCE, *left_out}, set()
    for root in roots:
        above = Path(os.path.realpath(root)).parents
        waiting = [os.fspath(root)]
        while waiting:
            path = waiting.pop()
            # Links are followed, but into each folder once, and never up to one that holds the root.
            if (real := Path(os.path.realpath(path))) in entered or real in above:
                continue
            entered.add(real)
            try:
                names = os.listdir(path)
            except OSError:
                yield path
                continue
            for name in names:
                if not os.path.isdir(child := os.path.join(path, name)):
                    yield from [child] if name.lower().endswith(_SUFFIXES) else []
                elif name not in unwanted and not _is_environment(child):
                    waiting.append(child)


def _is_environment(folder: str) -> bool:
    return any(os.path.exists(os.path.join(folder, sign)) for sign in _SIGNS_OF_AN_ENVIRONMENT)


def read(path: str) -> str:
    """The file's text, ending in a newline."""
    try:
        facts = os.stat(path)
        if not stat.S_ISREG(facts.st_mode):  # Opening a pipe would wait for ever.
            raise UnusableError("unreadable")
        if facts.st_size > MAX_FILE_BYTES:
            raise UnusableError("oversized")
        text = decode(Path(path).read_bytes())
    except OSError:
        raise UnusableError("unreadable") from None
    if not text.strip():
        raise UnusableError("empty")
    return text.rstrip("\n") + "\n"


def decode(data: bytes, *, declared: bool = True) -> str:
    """As Python would, and UTF-16 and UTF-32 too. Every line ending becomes a newline.

    Without `declared`, a coding declaration has no say.
    """
    wide = next((encoding for mark, encoding in _WIDE_MARKS.items() if data.startswith(mark)), None)
    try:
        # A declaration may share its lines with text that is not UTF-8, which `detect_encoding` would refuse.
        head = (line.decode(errors="replace").encode() for line in data[:4096].splitlines(keepends=True))
        is_utf8 = data.startswith(codecs.BOM_UTF8) or not declared
        text = data.decode(wide or ("utf-8-sig" if is_utf8 else tokenize.detect_encoding(head.__next__)[0]))
        text.encode()  # Some codecs can make lone surrogates.
    except (SyntaxError, UnicodeError, LookupError):
        raise UnusableError("binary" if b"\0" in data and not wide else "unreadable") from None
    if "\0" in text:
        raise UnusableError("binary")
    return text.replace("\r\n", "\n").replace("\r", "\n")
