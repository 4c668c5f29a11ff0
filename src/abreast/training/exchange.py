"""What the workers tell each other in a step. Each sends one report, and all get one summary."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from abreast.data import balancing
from abreast.engine import GradientPass, GradientReport, GradientTotals
from abreast.tracking.stopwatch import Stopwatch, Times
from abreast.training.signals import most_urgent


class StepReport(NamedTuple):
    gradients: GradientReport
    data: str
    """What this worker has read of a stream, or drawn from a sampler."""
    signal: int
    times: Times
    pace: Sequence[Any] | None
    """It is there only now and then."""
    data_checksum: int

    def pack(self) -> tuple[Any, ...]:
        return self.gradients.pack(), self.data, self.signal, tuple(self.times), self.pace, self.data_checksum


class StepSummary(NamedTuple):
    gradients: GradientTotals
    data: Sequence[str]
    """Each rank's, if they differ. Otherwise it is empty."""
    signal: int
    exchange_seconds: float
    """What the previous exchange took the worker that came last, and so did not wait."""
    paces: Sequence[Any] | None
    data_checksum: int

    @classmethod
    def unpack(cls, message: Sequence[Any]) -> "StepSummary":
        return cls(GradientTotals.unpack(message[0]), *message[1:])


def summarize(gradients: GradientPass, stopwatch: Stopwatch, messages: list[Any]) -> tuple[Any, ...]:
    """Turns all packed reports into a packed summary. In a large job, only rank 0 does this."""
    reports, data, signals, times, paces, checksums = zip(*messages, strict=True)
    totals = gradients.combine(reports)
    differing = data if len(set(data)) > 1 else ()
    seconds, speeds = stopwatch.note_ranks(times), balancing.summarize(paces)
    return totals.pack(), differing, most_urgent(signals), seconds, speeds, sum(checksums) & 0xFFFFFFFF
