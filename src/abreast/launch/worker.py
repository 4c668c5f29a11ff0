"""A worker process's life, from its start to its exit."""

import contextlib
import dataclasses
import io
import json
import os
import pickle
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from abreast.launch.failure import Failure
from abreast.lifetime import die_with_parent


def work(program: Callable[[], object], launcher: int, report_descriptor: int) -> NoReturn:
    """Exits through SystemExit, so that threads are joined and atexit handlers run as usual."""
    die_with_parent(launcher)
    rank, own_pid = int(os.environ["RANK"]), os.getpid()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True, write_through=False)  # Whole lines, none lost to a kill.
    try:
        program()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BaseException as error:
        if os.getpid() != own_pid:  # The program has forked, and this is its child.
            raise
        if not isinstance(error, SystemExit):
            _report(Failure.from_exception(rank, error), report_descriptor)
            sys.exit(1)
        if isinstance(error.code, int) and error.code % 256:  # Now, since exiting can take a while.
            _report(Failure.from_status(rank, error.code % 256), report_descriptor)
        raise
    sys.exit(0)


def _report(failure: Failure, descriptor: int) -> None:
    """Not to the terminal: the launcher shows the one failure that caused the others."""
    with contextlib.suppress(OSError), open(descriptor, "w") as report:
        report.write(json.dumps(dataclasses.asdict(failure)) + "\n")


if __name__ == "__main__":
    work(pickle.loads(bytes.fromhex(sys.argv[1])), int(sys.argv[2]), int(sys.argv[3]))
