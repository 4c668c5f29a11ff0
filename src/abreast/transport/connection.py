"""Chooses the fastest transport that works, and changes to Gloo if shared memory runs out."""

import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from abreast.errors import MismatchError, UsageError, notify, show_sides
from abreast.plan import Plan
from abreast.transport import native
from abreast.transport.alone import Alone
from abreast.transport.base import OutOfSharedMemoryError, Span, Transport
from abreast.transport.distributed import Distributed
from abreast.transport.place import Place, fresh_store, wait_for_all
from abreast.transport.segment import Segment
from abreast.transport.shared import SharedMemory

CHOICES = ("auto", "shm", "gloo", "nccl")


def connect(place: Place, choice: str, device: torch.device) -> Transport:
    """Meet the other workers. A transport that was asked for by name is never replaced."""
    if choice == "auto":
        choice = os.environ.get("ABREAST_TRANSPORT") or "auto"
    if choice not in CHOICES:
        raise UsageError(f"There is no transport {choice!r}. Choose one of {', '.join(CHOICES)}.")
    if (choice == "shm" and device.type != "cpu") or (choice == "nccl" and device.type != "cuda"):
        raise UsageError(f"The {choice} transport does not serve the device {device}. Leave the transport at 'auto'.")
    if place.workers == 1:
        return Alone()

    store = fresh_store(place)
    choice = _agree(store, place, choice, device)
    one_host = place.local_workers == place.workers
    if choice in ("gloo", "nccl"):
        return Distributed(store, place.rank, place.workers, choice, one_host=one_host)
    try:
        shared = SharedMemory(
            native.join(store, place.rank, range(place.workers), place.workers), place.rank, place.workers
        )
    except native.UnavailableError as error:
        if choice == "shm":
            raise _refusal(error) from None
        if error.one_host:
            _announce(place, error)
        return Distributed(store, place.rank, place.workers, "gloo", one_host=one_host)
    return _SharedWhileItLasts(shared, store, place, required=choice == "shm")


def _agree(store: dist.Store, place: Place, choice: str, device: torch.device) -> str:
    """Workers that chose differently would wait for each other for ever."""
    if choice == "auto" and device.type != "cpu":
        # NCCL refuses two workers on one GPU.
        own_gpu = device.type == "cuda" and (place.local_workers or 1) <= torch.cuda.device_count()
        choice = "nccl" if own_gpu and dist.is_nccl_available() else "gloo"
    store.set(f"choice/{place.rank}", choice)
    wait_for_all(store, [f"choice/{rank}" for rank in range(place.workers)])
    choices = {rank: store.get(f"choice/{rank}").decode() for rank in range(place.workers)}
    if len(set(choices.values())) > 1:
        raise MismatchError(
            f"The workers disagree on the transport:\n{show_sides(choices)}\n"
            "Give all of them the same transport and the same kind of device."
        )
    return choice


def _announce(place: Place, reason: Exception) -> None:
    if place.rank == 0:
        notify(f"using Gloo, which is slower but gives the same results, because {reason}")


def _refusal(reason: Exception) -> UsageError:
    return UsageError(f"The shm transport was asked for, but {reason}. With 'auto', Gloo takes its place.")


class _SharedWhileItLasts(Transport):
    """How much memory the gradients need is known only once training has begun."""

    def __init__(self, shared: SharedMemory, store: dist.Store, place: Place, *, required: bool) -> None:
        self.name, self.rank, self.workers = shared.name, shared.rank, shared.workers
        self._current: Transport = shared
        self._store = store
        self._place = place
        self._required = required

    def gather(self, message: bytes) -> list[bytes]:
        return self._current.gather(message)

    def find_trouble(self) -> Exception | None:
        return self._current.find_trouble()

    def exchange(self, activity: str, value: Any = None) -> list[Any]:
        return self._current.exchange(activity, value)

    def allocate(self, nbytes: int, counts: Sequence[int], device: torch.device) -> list[torch.Tensor]:
        try:
            return self._current.allocate(nbytes, counts, device)
        except OutOfSharedMemoryError as error:
            if self._required:
                raise _refusal(error) from None
            _announce(self._place, error)
        shared = self._current
        self._current = Distributed(self._store, self.rank, self.workers, "gloo", one_host=True)
        self.name = self._current.name
        shared.close()
        return self._current.allocate(nbytes, counts, device)

    def reduce(self, plan: Plan, spans: Sequence[Span], scale: float) -> bool:
        return self._current.reduce(plan, spans, scale)

    def share(self, nbytes: int) -> Segment | None:
        return self._current.share(nbytes)

    def close(self, error: BaseException | None = None) -> None:
        self._current.close(error)
