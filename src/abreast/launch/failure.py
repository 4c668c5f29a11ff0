"""Why a process ended."""

import os
import re
import signal
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum

from abreast import activity, callsite
from abreast.errors import AbreastError, MismatchError, WorkerError

_LAUNCHER = os.path.dirname(__file__)
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|gloo.*(Broken pipe|Timed out waiting)|NCCL.*remote process exited|"
    r"abreast\.errors\.WorkerError"
)
_FRAME = re.compile(r'^ *File "(.*)", line (\d+),? in (.*)$', re.MULTILINE)


class Role(IntEnum):
    """The lowest explains a job's end best."""

    CAUSE = 0
    SHARED = 1
    """All ranks raise it together."""
    BYSTANDER = 2
    """It only noticed that another had gone, or did not come."""


@dataclass(frozen=True)
class Failure:
    rank: int
    headline: str
    trace: str = ""
    status: int = 1
    role: int = Role.CAUSE
    place: callsite.Place | None = None
    inside: str = ""
    """The library function that was called there."""
    summary: str = ""
    """One line, for when another failure is the one shown."""
    blamed: list[int] = field(default_factory=list)

    @classmethod
    def from_exception(cls, rank: int, error: BaseException) -> "Failure":
        if type(error).__module__ == "torch.multiprocessing.spawn" and hasattr(error, "error_index"):
            return cls._from_spawned(error)
        places, inside = callsite.users_part(callsite.places_of(error))
        place = places[-1] if places else None
        at = f" at {callsite.describe(place)}" if place and not place[0].startswith(callsite.PACKAGE) else ""
        if isinstance(error, SystemExit | KeyboardInterrupt):
            code = error.code if isinstance(error, SystemExit) else 128 + signal.SIGINT
            status = code % 256 if isinstance(code, int) else 1
            how = f"exited with status {status}" if isinstance(error, SystemExit) else "was interrupted"
            after = _ours_or_last(error.__context__) if error.__context__ else None
            role = _role(after) if after else Role.CAUSE if isinstance(error, SystemExit) else Role.SHARED
            handling = f", while handling {_summarise(after)}" if after else ""
            return cls(rank, f"rank {rank} {how}{at}{handling}", "", status, role, place, inside, how)

        error = _ours_or_last(error)
        role, summary = _role(error), f"failed with {_summarise(error)}"
        if role is not Role.CAUSE and (own := _own_error_behind(error)) is not None:
            return cls.from_exception(rank, own)
        if isinstance(error, WorkerError):
            return cls(rank, str(error), "", 1, role, place, inside, summary, list(error.ranks))
        if isinstance(error, AbreastError):
            who = "the job" if isinstance(error, MismatchError) else f"rank {rank}"
            return cls(rank, _stopped(who, at, str(error)), "", 1, role, place, inside, summary)
        return cls(rank, f"rank {rank} failed{at}:", _format(error), 1, role, place, inside, summary)

    @classmethod
    def _from_spawned(cls, error: BaseException) -> "Failure":
        """The script has started its own workers with torch.multiprocessing, and one has failed."""
        rank: int = error.error_index  # type: ignore[attr-defined]
        if (status := getattr(error, "exit_code", None)) is not None:
            return cls.from_status(rank, status)
        trace = str(error).partition("error:\n")[2].rstrip()
        places, inside = callsite.users_part(places_in(trace))
        place = places[-1] if places else None
        at = f" at {callsite.describe(place)}" if place else ""
        if "abreast.errors.MismatchError: " in trace:
            words = trace.partition("abreast.errors.MismatchError: ")[2].partition("\n\nAt:")[0]
            return cls(rank, _stopped("the job", at, words), role=Role.SHARED)
        role = Role.BYSTANDER if _LOST_PEER.search(trace) else Role.CAUSE
        return cls(rank, f"rank {rank} failed{at}:", trace, 1, role, place, inside, "failed")

    @classmethod
    def from_status(cls, rank: int, status: int) -> "Failure":
        """`status` is negative for a signal."""
        names = {known.value: known.name for known in signal.Signals}
        how = (
            f"exited with status {status}" if status > 0 else f"was killed by {names.get(-status, f'signal {-status}')}"
        )
        return cls(rank, f"rank {rank} {how}", status=status if status > 0 else 128 - status, summary=how)


def first_cause(failures: Iterable[Failure]) -> Failure | None:
    """The earliest that is no mere consequence."""
    return min(failures, key=lambda failure: failure.role, default=None)


def places_in(text: str) -> list[callsite.Place]:
    """The frames in a traceback, or in a stack that faulthandler wrote, in the text's order."""
    return [(filename, int(line), function) for filename, line, function in _FRAME.findall(text)]


def _stopped(who: str, at: str, words: str) -> str:
    """A mismatch may name each rank's line itself."""
    return f"{who} stopped{'' if at in words else at}: {words}"


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _ours_or_last(error: BaseException) -> BaseException:
    """DDP wraps the text of a collective's error in a RuntimeError of its own."""
    ours = activity.background_error
    return ours if isinstance(ours, AbreastError) and str(ours) in _text(error) else error


def _role(error: BaseException) -> Role:
    if isinstance(error, MismatchError):
        return Role.SHARED
    lost = isinstance(error, WorkerError) or (isinstance(error, RuntimeError) and _LOST_PEER.search(_text(error)))
    return Role.BYSTANDER if lost else Role.CAUSE


def _own_error_behind(error: BaseException) -> BaseException | None:
    """As when a barrier in a `finally` block meets the others' all-reduce."""
    first = list(_chain(error))[-1]
    is_own = isinstance(first, Exception) and _role(_ours_or_last(first)) is Role.CAUSE
    return first if is_own and error.__cause__ is None and not error.__suppress_context__ else None


def _text(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error))


def _summarise(error: BaseException) -> str:
    first_line = (_text(error).strip().splitlines() or [""])[0]
    return (
        f"SyntaxError: {error}" if isinstance(error, SyntaxError) else first_line.removeprefix("abreast.errors.")[:200]
    )


def _format(error: BaseException) -> str:
    trace = traceback.TracebackException.from_exception(error)
    while trace.stack and trace.stack[0].filename.startswith((_LAUNCHER, "<frozen")):
        del trace.stack[0]
    return "".join(trace.format()).rstrip()
