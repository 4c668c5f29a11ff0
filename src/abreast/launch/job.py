"""Starts a job's workers, and ends all of them when one fails."""

import contextlib
import gc
import json
import os
import pickle
import signal
import socket
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import psutil

from abreast import cores
from abreast.errors import UsageError, require_integer
from abreast.launch.failure import Failure, first_cause
from abreast.launch.worker import work
from abreast.lifetime import adopt_orphans

MAX_WORKERS = 1024
FORK_IS_SAFE = sys.platform == "linux"

_LOOK_SECONDS = 0.05
_GRACE_SECONDS = 0.5
_CAUSE_SECONDS = 1.25
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if os.name == "posix" else ()


@dataclass
class _Worker:
    rank: int
    pid: int
    reports: int
    status: int | None = None
    received: bytearray = field(default_factory=bytearray)

    def look(self) -> Failure | None:
        """The status is read first, so that a worker that has ended has also said all that it will."""
        if self.status is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.status = os.waitstatus_to_exitcode(ended[1])
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self.reports, 1 << 16):
                self.received += data
        if self.received.endswith(b"\n"):
            return Failure(**json.loads(self.received))
        return Failure.from_status(self.rank, self.status) if self.status else None


def check_workers(workers: int) -> int:
    if os.name != "posix":
        raise UsageError("abreast cannot start workers on this system. Start the script with torchrun.")
    workers = require_integer("The number of workers", workers, 1, "a number of processes")
    if workers > MAX_WORKERS:
        raise UsageError(f"{workers:,} workers were asked for. Ask for at most {MAX_WORKERS:,} on one host.")
    return workers


def share_cores(workers: int) -> None:
    """Thread pools read this variable when torch and NumPy are imported, so it must come first."""
    if check_workers(workers) > 1:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores.count() // workers)))


def launch(program: Callable[[], object], workers: int) -> Failure | None:
    """Run `program` on every worker. Call it only from a process that has computed nothing with torch.

    In a forked worker it ends in SystemExit, so callers must have no clean-up around it.
    """
    share_cores(workers)
    from torch.distributed import TCPStore

    from abreast.transport.place import exit_key

    if FORK_IS_SAFE:
        _preload()
    # Bound before any worker starts, so nobody can take the port, and only on loopback.
    listener = socket.create_server(("127.0.0.1", 0), backlog=MAX_WORKERS)
    port = listener.getsockname()[1]
    os.environ.update(_shared_environment(workers, port))
    adopt_orphans()
    started: list[_Worker] = []
    for rank in range(workers):
        started.append(_start(program, rank, started, listener))
    with _noting_signals() as signals:
        try:
            # Only now, since its thread would not survive a fork.
            store = TCPStore(
                "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
            )
            failure = _watch(started, signals, lambda rank: store.set(exit_key(rank), ""))
        except BaseException:
            _stop(started)
            raise
        if failure is not None:
            _stop(started)
    return failure


def _preload() -> None:
    import torch._dynamo  # noqa: F401  # The first optimizer imports it, which takes longer than torch.

    import abreast.run  # noqa: F401

    # A collection in a worker would touch, and so copy, every page of these modules.
    gc.freeze()


def _shared_environment(workers: int, port: int) -> dict[str, str]:
    """As torchrun sets it on one host."""
    return {
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(workers)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RUN_ID": str(uuid.uuid4()),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
    }


def _start(program: Callable[[], object], rank: int, earlier: list[_Worker], listener: socket.socket) -> _Worker:
    own = dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank))
    launcher = os.getpid()
    reading, writing = os.pipe()
    if not FORK_IS_SAFE:
        os.set_inheritable(writing, True)
        arguments = ["-m", "abreast.launch.worker", pickle.dumps(program).hex(), str(launcher), str(writing)]
        pid = os.posix_spawn(sys.executable, [sys.executable, *arguments], os.environ | own)
    else:
        sys.stdout.flush()
        if (pid := os.fork()) == 0:
            listener.close()
            for descriptor in (reading, *(worker.reports for worker in earlier)):
                os.close(descriptor)
            os.environ.update(own)
            _separate_generators()
            work(program, launcher, writing)
    os.close(writing)
    os.set_blocking(reading, False)
    return _Worker(rank, pid, reading)


def _separate_generators() -> None:
    """Unseeded draws differ between fresh processes. `random` sees to that by itself."""
    import numpy as np
    import torch

    torch.default_generator.seed()
    np.random.seed()


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    signals: list[int] = []
    wanted = [number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]  # As under nohup.
    before = {number: signal.signal(number, lambda received, _: signals.append(received)) for number in wanted}
    try:
        yield signals
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _watch(workers: list[_Worker], signals: list[int], on_exit: Callable[[int], None]) -> Failure | None:
    failures: dict[int, Failure] = {}
    deadline = float("inf")
    while True:
        for worker in [worker for worker in workers if worker.status is None]:
            if failure := worker.look():
                failures.setdefault(worker.rank, failure)
            if worker.status is not None:
                on_exit(worker.rank)
        cause = first_cause(failures.values())
        if signals or cause:
            # Time for Ctrl-C to unwind the workers, or for the cause to follow a bystander's report.
            deadline = min(deadline, time.monotonic() + (_GRACE_SECONDS if signals else _CAUSE_SECONDS))
        explained = cause and not cause.bystander and not signals
        if explained or time.monotonic() > deadline or all(worker.status is not None for worker in workers):
            break
        time.sleep(_LOOK_SECONDS)
    if signals:
        return Failure(0, f"stopped by {signal.Signals(signals[0]).name}", 128 + signals[0])
    return cause


def _stop(workers: list[_Worker]) -> None:
    """Ask the workers and their descendants to end, then make them."""
    running = [worker for worker in workers if worker.status is None]
    descendants = psutil.Process().children(recursive=True)
    for worker in running:
        # One that has reported is on its way out, running its exit handlers.
        if not worker.received:
            os.kill(worker.pid, signal.SIGTERM)
    deadline = time.monotonic() + _GRACE_SECONDS
    while any(worker.status is None for worker in running) and time.monotonic() < deadline:
        time.sleep(_LOOK_SECONDS / 5)
        for worker in running:
            worker.look()
    for process in descendants:
        with contextlib.suppress(psutil.Error):
            process.kill()
    for worker in running:
        if worker.status is None:
            worker.status = os.waitstatus_to_exitcode(os.waitpid(worker.pid, 0)[1])
