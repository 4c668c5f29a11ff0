"""The errors that abreast raises, and its one-line notices.

Both escape control characters, so a message may hold any name of a user's folder, host or tensor as it is.
"""

import errno
import sys
from collections.abc import Iterable, Mapping


class AbreastError(Exception):
    """Base of every error that abreast raises. The message gives the cause and the remedy."""

    def __str__(self) -> str:
        return printable(super().__str__())

    def add_note(self, note: str) -> None:
        super().add_note(printable(note))


class UsageError(AbreastError, ValueError):
    """An argument, a file or the training loop is not what abreast can work with."""


class MismatchError(AbreastError, RuntimeError):
    """The workers disagree on something that they must share."""


class WorkerError(AbreastError, RuntimeError):
    """Another worker failed, died, left or did not come."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)
        """Those at fault, where they are known."""


class StorageError(AbreastError, OSError):
    """A run's files could not be written."""


def cannot_write(what: object, error: OSError) -> StorageError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    remedy = "Free some space" if full else "Mend that"
    return StorageError(
        f"{what} could not be written: {error.strerror or error}. Earlier checkpoints are whole. "
        f"{remedy}, and run the same command to resume."
    )


def refuse_newer(found: object, known: int, path: object) -> None:
    if isinstance(found, int) and found > known:
        raise UsageError(
            f"{path} has format {found}, but this version of abreast knows formats up to {known}. Upgrade abreast."
        )


def notify(message: str) -> None:
    """Say one line on standard error."""
    print(f"abreast: {printable(message)}", file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """Users' text, with whatever would steer a terminal written as an escape."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


class Notices:
    """For what all workers find out together, and the user needs to hear only once."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._said: set[str] = set()

    def mute(self, topic: str) -> None:
        self._said.add(topic)

    def once(self, topic: str, message: str) -> None:
        if self._rank == 0 and topic not in self._said:
            self._said.add(topic)
            notify(message)


def require_integer(name: str, value: object, minimum: int, meaning: str) -> int:
    """Return `value` as an int, or explain what `name` has to be."""
    if not isinstance(value, bool) and hasattr(value, "__index__") and value.__index__() >= minimum:
        return int(value.__index__())
    raise UsageError(f"{name} is {value!r}, but it is {meaning}. Pass a whole number of at least {minimum}.")


def name_ranks(ranks: Iterable[int]) -> str:
    """Write ranks briefly: 'rank 1', 'ranks 0, 2-5'."""
    ordered = sorted(ranks)
    spans: list[list[int]] = []
    for rank in ordered:
        if spans and spans[-1][1] == rank - 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    text = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def show_sides(by_rank: Mapping[int, str], most: int = 8) -> str:
    """One indented line for each distinct value, with the ranks that hold it."""
    sides: dict[str, list[int]] = {}
    for rank, side in sorted(by_rank.items()):
        sides.setdefault(side, []).append(rank)
    lines = [f"  {name_ranks(ranks)}: {side}" for side, ranks in sides.items()]
    if len(lines) > most:
        lines[most:] = [f"  and {len(lines) - most} more"]
    return "\n".join(lines)
