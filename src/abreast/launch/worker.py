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
        sys.stdout.reconfigure(line_buffering=True)  # Whole lines, and none lost to a kill.
    try:
        program()
    except SystemExit:
        raise
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BaseException as error:
        if os.getpid() != own_pid:  # The program has forked, and this is its child.
            raise
        # The launcher shows the one failure that caused the others.
        failure = dataclasses.asdict(Failure.from_exception(rank, error))
        with contextlib.suppress(OSError), open(report_descriptor, "w") as report:
            report.write(json.dumps(failure) + "\n")
        sys.exit(1)
    sys.exit(0)


if __name__ == "__main__":
    work(pickle.loads(bytes.fromhex(sys.argv[1])), int(sys.argv[2]), int(sys.argv[3]))
