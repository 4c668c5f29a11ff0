"""JSON and JSON Lines, read as far as they are whole."""

import codecs
import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from abreast.errors import UsageError

Row = dict[str, Any]

_BLOCK_BYTES = 1 << 18
_TAIL_BYTES, _LONGEST_TAIL_BYTES = 1 << 18, 1 << 24
_BYTES_WORTH_SEEKING = 1 << 23


class DamagedError(UsageError):
    """A file is there, but cannot be read."""


def read_document(path: Path) -> Row | None:
    """None if there is no such file."""
    try:
        document = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise DamagedError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise DamagedError(f"{path} is damaged: {error}.") from None
    if not isinstance(document, dict):
        raise DamagedError(f"{path} is damaged: it does not hold a JSON object.")
    return document


class Log:
    """A `.jsonl` file. One that is missing has no rows, and a torn last line is not counted as bad."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._failure: str | None = None
        self.bad_lines = 0
        """Callers add the rows that are JSON, but not what the format says."""
        self.skimmed = False
        """Whether `skim` passed over any lines."""

    @property
    def problems(self) -> list[str]:
        if self._failure:
            return [f"{self._path.name} cannot be read: {self._failure}."]
        lines = "line" if self.bad_lines == 1 else "lines"
        return [f"Skipped {self.bad_lines:,} damaged {lines} of {self._path.name}."] if self.bad_lines else []

    def blocks(self) -> Iterator[list[Row]]:
        """All rows, some thousands at a time."""
        with self._reading(), self._open() as file:
            while lines := file.readlines(_BLOCK_BYTES):
                yield self._parse(lines)
                # A live run may complete this line at any moment, and its second half would look like damage.
                if not lines[-1].endswith(b"\n"):
                    break

    def tail(self) -> list[Row]:
        """The last rows, at a cost that does not depend on the file's size."""
        with self._reading(), self._open() as file:
            size, length = os.fstat(file.fileno()).st_size, _TAIL_BYTES
            while length <= _LONGEST_TAIL_BYTES:
                _seek_line(file, size - length)
                if (rows := self._parse(file.readlines())) or length >= size:
                    return rows
                length *= 8
        return []

    def skim(self, count: int) -> list[Row]:
        """All rows of a small file. Of a large one, about `count` from its first to its last."""
        with self._reading(), self._open() as file:
            size = os.fstat(file.fileno()).st_size
            if size < _BYTES_WORTH_SEEKING:
                return self._parse(file.readlines())
            lines = {}
            for index in range(count):
                start = _seek_line(file, size * index // count)
                lines[start] = file.readline()
            self.skimmed = sum(map(len, lines.values())) < size
            return self._parse([line for line in lines.values() if line]) + self.tail()[-1:]
        return []

    def _open(self) -> BinaryIO:
        with self._path.open("rb") as file:
            if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
                raise OSError(0, "it was saved as UTF-16, not UTF-8")
        return self._path.open("rb")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass
        except OSError as error:
            self._failure = error.strerror

    def _parse(self, lines: list[bytes]) -> list[Row]:
        # One call of the parser for all lines is several times faster than one for each.
        with contextlib.suppress(ValueError, RecursionError):
            whole = json.loads(b"[" + b",".join(lines) + b"]")
            if len(whole) == len(lines) and set(map(type, whole)) <= {dict}:
                return list(whole)
        rows = []
        for line in lines:
            text = line.decode(errors="replace").removeprefix("\ufeff")
            try:
                row = json.loads(text)
            except (ValueError, RecursionError):
                row = None
            if isinstance(row, dict):
                rows.append(row)
            elif text.strip() and ("\n" in text or "\r" in text):  # Else it is blank, or torn.
                self.bad_lines += 1
        return rows


def _seek_line(file: BinaryIO, offset: int) -> int:
    """Go to the first line that starts at or after `offset`."""
    file.seek(max(offset - 1, 0))
    if offset > 0:
        file.readline()
    return file.tell()
