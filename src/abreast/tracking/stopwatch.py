"""Splits each rank's time into data, compute, communication and waiting."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

Reading = tuple[float, float, float, float, float]
"""Seconds in all; in data, communication and waiting; and in the last exchange."""


@dataclass(frozen=True)
class Lap:
    ranks: list[list[float]]
    """Each one's seconds in data, compute, communication and waiting."""

    @property
    def slowest_rank(self) -> int:
        """The one that the others wait for."""
        return max(range(len(self.ranks)), key=lambda rank: self.ranks[rank][0] + self.ranks[rank][1])


class Stopwatch:
    """Readings travel with each step's report, so they cost no exchange of their own."""

    def __init__(self) -> None:
        self.data = self.communication = self._waiting = self._last_exchange = 0.0
        self._began: float | None = None
        self._everyones: Sequence[Reading] = ()
        self._at_last_lap: Sequence[Reading] = ()

    def start(self) -> None:
        if self._began is None:
            self._began = time.perf_counter()

    def reading(self) -> Reading:
        return (
            time.perf_counter() - (self._began or 0),
            self.data,
            self.communication,
            self._waiting,
            self._last_exchange,
        )

    def note_exchange(self, seconds: float, everyones: Sequence[Reading]) -> None:
        # The last to come did not wait, so its time is the cost of the exchange itself.
        cost = min([reading[4] for reading in everyones])
        self.communication += cost
        self._waiting += self._last_exchange - cost
        self._last_exchange, self._everyones = seconds, everyones

    def lap(self) -> Lap | None:
        """Since the last one."""
        if self._everyones is self._at_last_lap:
            return None
        ranks = []
        for rank, now in enumerate(self._everyones):
            before = self._at_last_lap[rank] if self._at_last_lap else (0.0,) * 5
            total, data, communication, waiting, unsplit = (new - old for new, old in zip(now, before, strict=True))
            ranks.append([data, total - data - communication - waiting - unsplit, communication, waiting + unsplit])
        self._at_last_lap = self._everyones
        return Lap([[round(max(0.0, seconds), 5) for seconds in own] for own in ranks])
