"""Why a worker ended, as the launcher tells it."""

import os
import signal
import traceback
from collections.abc import Iterable
from dataclasses import dataclass

from abreast import callsite
from abreast.errors import AbreastError, MismatchError, WorkerError

_LAUNCHER = os.path.dirname(__file__)


@dataclass(frozen=True)
class Failure:
    rank: int
    report: str
    status: int = 1
    bystander: bool = False
    """It only noticed that another worker had gone."""

    @classmethod
    def from_exception(cls, rank: int, error: BaseException) -> "Failure":
        trace = traceback.TracebackException.from_exception(error)
        if isinstance(error, WorkerError):
            return cls(rank, str(error), bystander=True)
        if isinstance(error, AbreastError):
            frame = callsite.blame(trace.stack)
            ours = frame is None or frame.filename.startswith(callsite.PACKAGE)
            where = "" if ours else f" at {callsite.describe(frame)}"
            who = "the job" if isinstance(error, MismatchError) else f"rank {rank}"
            return cls(rank, f"{who} stopped{where}: {error}")
        while trace.stack and trace.stack[0].filename.startswith((_LAUNCHER, "<frozen")):
            del trace.stack[0]
        return cls(rank, f"rank {rank} failed:\n{''.join(trace.format()).rstrip()}")

    @classmethod
    def from_status(cls, rank: int, status: int) -> "Failure":
        """`status` is negative for a signal."""
        if status > 0:
            return cls(rank, f"rank {rank} exited with status {status}", status)
        names = {known.value: known.name for known in signal.Signals}
        hint = ". If nobody sent that, memory probably ran out: lower micro, or use fewer workers."
        report = f"rank {rank} was killed by {names.get(-status, f'signal {-status}')}"
        return cls(rank, report + (hint if status == -signal.SIGKILL else ""), 128 - status)


def first_cause(failures: Iterable[Failure]) -> Failure | None:
    """The earliest that is no mere consequence."""
    return min(failures, key=lambda failure: failure.bystander, default=None)
