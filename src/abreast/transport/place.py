"""This process's place in the job, and the store through which the workers find each other."""

import os
import time
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache

import torch.distributed as dist

from abreast import activity
from abreast.errors import UsageError, WorkerError, name_ranks

_MEETING_TIME = timedelta(minutes=30)


@dataclass(frozen=True)
class Place:
    rank: int
    workers: int
    local_rank: int
    local_workers: int | None
    """The number on this host, where the launcher tells."""


def find_place() -> Place:
    """From a process group that already exists, or else from the launcher's variables."""
    if _has_group():
        rank, workers = dist.get_rank(), dist.get_world_size()
    else:
        rank, workers = _variable("RANK") or 0, _variable("WORLD_SIZE") or 1
        if workers == 1:
            rank = 0
        elif missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
            raise UsageError(
                f"WORLD_SIZE is {workers}, but {' and '.join(missing)} {'is' if len(missing) == 1 else 'are'} not set. "
                "Start the script with `abreast run` or torchrun, or unset WORLD_SIZE to train on one worker."
            )
        if not 0 <= rank < workers:
            raise UsageError(f"RANK is {rank} and WORLD_SIZE is {workers}. Ranks count from 0 to WORLD_SIZE - 1.")
    local_rank = _variable("LOCAL_RANK")
    return Place(rank, workers, rank if local_rank is None else local_rank, _variable("LOCAL_WORLD_SIZE"))


def fresh_store(place: Place) -> dist.Store:
    """Keys that no earlier run or attempt has used, since stale ones send workers to dead ports."""
    if _has_group():
        store = dist.distributed_c10d._get_default_store()
    else:
        store = _launchers_store(os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"], place)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    # Counted in the store, which a new process or a new group replaces together with its counts.
    meeting = store.add(f"abreast/{attempt}/meetings/{place.rank}", 1)
    return dist.PrefixStore(f"abreast/{attempt}/{meeting}", store)


def wait_for_all(
    store: dist.Store, keys: list[str], timeout: timedelta = _MEETING_TIME, *, ranks_are_workers: bool = True
) -> None:
    """Wait for each rank's key. The store's own wait would heed neither Ctrl-C nor a worker's exit."""
    launchers = store
    while isinstance(launchers, dist.PrefixStore):
        launchers = launchers.underlying_store
    began = time.monotonic()
    while not store.check(keys):
        waited = time.monotonic() - began
        time.sleep(min(0.05, waited / 8))
        if waited < 0.2:
            continue
        exited = [rank for rank in range(len(keys)) if ranks_are_workers and launchers.check([exit_key(rank)])]
        late = [rank for rank, key in enumerate(keys) if not store.check([key])]
        activity.note_wait(late)
        if gone := sorted(set(exited) & set(late)):
            raise WorkerError(
                f"{name_ranks(gone).capitalize()} exited without joining the others. "
                "Every worker has to call init_process_group or abreast.start.",
                gone,
            )
        if late and waited > timeout.total_seconds():
            raise WorkerError(
                f"{name_ranks(late).capitalize()} did not join the others within {timeout}. See that the number of "
                "workers is the one that the script expects, and move long preparations to after the meeting.",
                late,
            )


def exit_key(rank: int) -> str:
    """What abreast's launcher sets in its store when a worker has exited."""
    return f"abreast/exited/{rank}"


@lru_cache(maxsize=1)
def _launchers_store(address: str, port: str, place: Place) -> dist.Store:
    """Kept for the life of the process: rank 0 may be its server, and others may still be reading."""
    store: dist.Store = next(dist.rendezvous("env://", place.rank, place.workers))[0]
    return store


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _variable(name: str) -> int | None:
    text = os.environ.get(name)
    try:
        return int(text) if text else None
    except ValueError:
        raise UsageError(f"The variable {name} is {text!r}. Set it to a whole number, or unset it.") from None
