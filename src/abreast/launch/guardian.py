"""Splits the launcher in two processes, so that whichever is killed, the other ends the job.

The first is the one that the user started. It only passes signals on and waits. The second supervises.
"""

import contextlib
import os
import selectors
import signal
import time
from collections.abc import Callable, Collection
from typing import Any, NoReturn

import psutil

from abreast.lifetime import adopt_orphans

# A signal to the whole process group reaches both halves within this time.
_TWIN_SECONDS = 0.1
# They remove the job's named shared memory once all others have gone.
_CLEANERS = ("torch_shm_manager", "multiprocessing.resource_tracker")


class Signals:
    """The supervisor's signals, as events in its loop."""

    def __init__(self, numbers: Collection[int], from_guardian: int) -> None:
        self._from_guardian = from_guardian
        self._direct, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        self._numbers = numbers
        self._halves: dict[int, tuple[int, float]] = {}
        self._ready: list[tuple[int, bool]] = []
        self.orphaned = False
        self.interrupted = False
        self._before: dict[int, Any] = {
            number: signal.signal(number, lambda *_: None) for number in (*numbers, signal.SIGCHLD)
        }
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)

    def serve(self, selector: selectors.BaseSelector) -> None:
        for source in (self._direct, self._from_guardian):
            selector.register(source, selectors.EVENT_READ, lambda source=source: self._read(source))

    def _read(self, source: int) -> None:
        numbers = os.read(source, 256)
        self.orphaned |= not numbers
        self.interrupted |= signal.SIGINT in numbers
        for number in (number for number in numbers if number in self._numbers):
            first = self._halves.pop(number, None)
            if first is not None:
                self._ready.append((number, first[0] != source))
            if first is None or first[0] == source:
                self._halves[number] = source, time.monotonic()

    @property
    def pending(self) -> bool:
        return bool(self._halves or self._ready)

    def take(self) -> list[tuple[int, bool]]:
        """Each signal since the last call, and whether the workers have had it too, as from Ctrl-C."""
        for number, (_, arrived) in list(self._halves.items()):
            if time.monotonic() - arrived > _TWIN_SECONDS:
                del self._halves[number]
                self._ready.append((number, False))
        ready, self._ready = self._ready, []
        return ready

    def disown(self) -> None:
        """In a forked worker."""
        signal.set_wakeup_fd(-1)
        for number, handler in self._before.items():
            signal.signal(number, handler)
        for descriptor in (self._direct, self._waker, self._from_guardian):
            os.close(descriptor)


def split(numbers: Collection[int]) -> Signals:
    """Returns in the supervisor only."""
    wanted = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]  # As under nohup.
    strangers = set(psutil.Process().children(recursive=True))  # A shell's `> >(tee log)`, for one.
    adopt_orphans()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    reading, writing = os.pipe()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
    if supervisor := os.fork():
        os.close(reading)
        for number in wanted:
            signal.signal(number, lambda received, _: _pass_on(received, writing))
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        _guard(supervisor, strangers)
    os.close(writing)
    adopt_orphans()
    signals = Signals(wanted, reading)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return signals


def _pass_on(number: int, descriptor: int) -> None:
    with contextlib.suppress(BrokenPipeError):
        os.write(descriptor, bytes([number]))


def _guard(supervisor: int, strangers: set[psutil.Process]) -> NoReturn:
    status = os.waitstatus_to_exitcode(os.waitpid(supervisor, 0)[1])
    end_descendants(spare=strangers)
    os._exit(status if status >= 0 else 128 - status)


def end_descendants(
    *, grace: float = 0.0, spare: Collection[psutil.Process] = (), pause: Callable[[float], object] = time.sleep
) -> None:
    """Ask them to end, and after `grace` make them. One that forks meanwhile is found on the next pass."""
    began, asked = time.monotonic(), set()
    while left := [one for one in psutil.Process().children(recursive=True) if one not in spare and _is_alive(one)]:
        waited = time.monotonic() - began
        if waited > grace + 10:  # It is stuck in the kernel, or has become another user's.
            return
        for process in left:
            with contextlib.suppress(psutil.Error):
                if any(name in " ".join(process.cmdline()[:6]) for name in _CLEANERS) and waited < grace + 3:
                    continue
                if waited >= grace:
                    process.kill()
                elif process not in asked:
                    asked.add(process)
                    process.terminate()
        pause(0.01)


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False
