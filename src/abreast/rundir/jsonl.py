"""Logs in JSON Lines: a writer that can cut one back, and a reader for one that is growing, huge or damaged."""

import codecs
import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from abreast.rundir.formats import JsonObject

_ENCODE = json.JSONEncoder(check_circular=False).encode

_BLOCK_BYTES = 1 << 18
_TAIL_BYTES, _LONGEST_TAIL_BYTES = 1 << 18, 1 << 24
_BYTES_WORTH_SEEKING = 1 << 23


class Lines:
    """Appends to a log. Its length is counted in lines, since an editor may change the bytes of their endings."""

    def __init__(self, path: Path, keep: int | None, last_step: int | None = None) -> None:
        """Cut the file back to at most `keep` whole lines, with none after `last_step`."""
        self.count, end = _kept_lines_and_bytes(path, keep, last_step) if path.exists() else (0, 0)
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115
        self._file.truncate(end)

    def append(self, record: dict[str, Any]) -> None:
        line = _ENCODE(record).encode() + b"\n"
        while line:  # A disk that is nearly full takes a part, and refuses the rest.
            line = line[self._file.write(line) :]
        self.count += 1

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _kept_lines_and_bytes(path: Path, keep: int | None, last_step: int | None) -> tuple[int, int]:
    count = end = 0
    with open(path, "rb") as file:
        for line in file:
            if count == keep or not line.endswith(b"\n"):
                break
            # `keep` alone would keep too much if someone has deleted lines.
            step = line[9 : line.find(b",")] if line.startswith(b'{"step": ') else b""
            if last_step is not None and step.isdigit() and int(step) > last_step:
                break
            count += 1
            end += len(line)
    return count, end


class LogReader:
    """A missing file has no rows, and a torn last line does not count as damaged."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._failure: str | None = None
        self.bad_lines = 0
        """Callers also count here the rows that are valid JSON but do not follow the format."""
        self.skimmed = False
        """Whether `skim` passed over any lines."""

    @property
    def problems(self) -> list[str]:
        if self._failure:
            return [f"{self._path.name} cannot be read: {self._failure}."]
        lines = "line" if self.bad_lines == 1 else "lines"
        return [f"Skipped {self.bad_lines:,} damaged {lines} of {self._path.name}."] if self.bad_lines else []

    def blocks(self) -> Iterator[list[JsonObject]]:
        """Yield all rows, some thousands at a time."""
        with self._recording_failure(), self._open() as file:
            while lines := file.readlines(_BLOCK_BYTES):
                yield self._parse(lines)
                # A live run may complete this line at any moment, and its second half would look like damage.
                if not lines[-1].endswith(b"\n"):
                    break

    def pairs(self, pattern: re.Pattern[bytes], keys: tuple[str, str]) -> Iterator[list[tuple[Any, Any]]]:
        """Yield an int and a float of each row. `pattern` finds their text in a line as abreast writes it."""
        with self._recording_failure(), self._open() as file:
            while lines := file.readlines(_BLOCK_BYTES):
                found = pattern.findall(b"".join(lines))
                if len(found) == len(lines):  # That is several times as fast as parsing.
                    yield [(int(first), float(second)) for first, second in found]
                else:
                    yield [(row.get(keys[0]), row.get(keys[1])) for row in self._parse(lines)]

    def tail(self) -> list[JsonObject]:
        """Return the last rows, at a cost that does not depend on the file's size."""
        with self._recording_failure(), self._open() as file:
            size, length = os.fstat(file.fileno()).st_size, _TAIL_BYTES
            while length <= _LONGEST_TAIL_BYTES:
                _seek_line(file, size - length)
                rows = self._parse(file.readlines())
                if rows or length >= size:
                    return rows
                length *= 8
        return []

    def skim(self, count: int) -> list[JsonObject]:
        """Return all rows of a small file, or about `count` evenly spread rows of a large one, and its last."""
        with self._recording_failure(), self._open() as file:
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
    def _recording_failure(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass
        except OSError as error:
            self._failure = error.strerror

    def _parse(self, lines: list[bytes]) -> list[JsonObject]:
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
            elif text.strip() and ("\n" in text or "\r" in text):  # Otherwise it is blank, or torn.
                self.bad_lines += 1
        return rows


def _seek_line(file: BinaryIO, offset: int) -> int:
    """Go to the first line that starts at or after `offset`."""
    file.seek(max(offset - 1, 0))
    if offset > 0:
        file.readline()
    return file.tell()
