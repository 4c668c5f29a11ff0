"""The supervisor's signals, as events in its loop. Each may come directly, through the guardian, or both ways."""

import contextlib
import os
import selectors
import signal
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

# Signals of one kind this close are one: `timeout` sends its own to the launcher, and then to the whole group.
_ECHO_SECONDS = 0.1
# On a busy host, the guardian may be this late with a signal that has reached the whole group.
_GUARDIAN_SECONDS = 1.0


@dataclass
class _Arrival:
    began: float = field(default_factory=time.monotonic)
    direct: bool = False
    passed_on: bool = False


class Signals:
    def __init__(self, numbers: Collection[int], from_guardian: int) -> None:
        self._from_guardian = from_guardian
        self._direct, self._waker = os.pipe()
        for descriptor in (self._direct, self._waker, from_guardian):
            os.set_blocking(descriptor, False)
        self._numbers = numbers
        self._arrivals: dict[int, _Arrival] = {}
        self._heard: set[int] = set()
        self.orphaned = False
        self._before: dict[int, Any] = {
            number: signal.signal(number, lambda *_: None) for number in (*numbers, signal.SIGCHLD)
        }
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)

    def serve(self, selector: selectors.BaseSelector) -> None:
        for source in (self._direct, self._from_guardian):
            selector.register(source, selectors.EVENT_READ, self._read)

    def _read(self) -> None:
        for source in (self._direct, self._from_guardian):
            with contextlib.suppress(BlockingIOError):
                numbers = os.read(source, 4096)
                self.orphaned |= not numbers
                for number in set(numbers).intersection(self._numbers):
                    self._heard.add(number)
                    arrival = self._arrivals.setdefault(number, _Arrival())
                    arrival.direct |= source == self._direct
                    arrival.passed_on |= source == self._from_guardian

    def has_come(self, numbers: Collection[int]) -> bool:
        """Whether one of them has, up to this very moment."""
        self._read()
        return not self._heard.isdisjoint(numbers)

    @property
    def pending(self) -> bool:
        self._read()
        return bool(self._arrivals)

    def take(self) -> list[tuple[int, bool]]:
        """Each signal since the last call, and whether the workers have had it too, as from Ctrl-C."""
        now, ready = time.monotonic(), []
        if self._arrivals:
            self._read()
        for number, arrival in list(self._arrivals.items()):
            if now - arrival.began > (_ECHO_SECONDS if arrival.passed_on else _GUARDIAN_SECONDS):
                del self._arrivals[number]
                ready.append((number, arrival.direct and arrival.passed_on))
        return ready

    def disown(self) -> None:
        """In a forked worker."""
        signal.set_wakeup_fd(-1)
        for number, handler in self._before.items():
            signal.signal(number, handler)
        for descriptor in (self._direct, self._waker, self._from_guardian):
            os.close(descriptor)
