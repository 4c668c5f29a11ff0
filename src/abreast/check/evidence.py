"""All that the probes have written down about one run of a script, by rank."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from abreast.check import records
from abreast.check.epochs import Diet
from abreast.check.records import Backward, Bits, Call, Closed, Draw, Fetched, Input, LoaderOf, Member, Opened, Round

R = TypeVar("R")

_MOST_OF_A_KIND = 50_000


class Trace:
    """One process. What grows with the steps is read from its files as it is needed."""

    def __init__(self, events: Path) -> None:
        self.process = int(events.stem)
        self.diet = Diet()
        self._events = events
        self._records: dict[type, list[Any]] = defaultdict(list)
        self.has_bits = False
        for record in records.read(events):
            if isinstance(record, Opened | Fetched | Closed | Input | Backward) or (
                isinstance(record, Draw) and record.where != "fetch"
            ):
                self.diet.take(record)
            elif isinstance(record, Bits):
                self.has_bits = True
            else:
                self._records[type(record)][_MOST_OF_A_KIND:] = [record]
        self.diet.settle()
        self._records[Draw] += self.diet.draws

    def all(self, kind: type[R]) -> list[R]:
        return self._records[kind]

    def rounds(self) -> Iterator[Round]:
        return records.read(self._events.with_suffix(".rounds"))

    def calls(self) -> Iterator[Call]:
        return records.read(self._events.with_suffix(".calls"))

    def bits(self) -> Iterator[Bits]:
        return (record for record in records.read(self._events) if isinstance(record, Bits))


@dataclass(frozen=True)
class Ending:
    status: int | None
    """None if the check has stopped the job."""
    report: str = ""
    """The launcher's, of a failure."""
    why_stopped: str = ""


class Evidence:
    def __init__(self, folder: Path, ending: Ending) -> None:
        self.ending = ending
        self.processes = [Trace(path) for path in sorted(folder.glob("*.events"), key=lambda path: int(path.stem))]
        by_process = {trace.process: trace for trace in self.processes}
        candidates: dict[int, list[Trace]] = defaultdict(list)
        for trace in self.processes:
            if (owners := trace.all(LoaderOf)) and (owner := by_process.get(owners[0].process)):
                owner.all(Draw).extend(trace.all(Draw))
            elif members := trace.all(Member):
                candidates[members[-1].rank].append(trace)
        # A script that starts its own workers has the launcher's rank too, and may start them more than once.
        self.ranks = {
            rank: max(traces, key=lambda one: (one.diet.passes or one.has_bits, one.all(Member)[-1].size or 0))
            for rank, traces in sorted(candidates.items())
        }
        self.trainers = {rank: trace for rank, trace in self.ranks.items() if trace.diet.passes}
        self.early_rounds = list(islice(self.rounds(), records.EARLY_ROUNDS))

    def rounds(self) -> Iterator[dict[int, Round]]:
        """By rank, as long as all ranks that train have one."""
        for rounds in zip(*(trace.rounds() for trace in self.trainers.values()), strict=False):
            yield dict(zip(self.trainers, rounds, strict=True))

    def everyones(self, kind: type[R]) -> list[R]:
        return [record for trace in self.processes for record in trace.all(kind)]

    @property
    def was_shortened(self) -> bool:
        epochs = (epoch for trace in self.ranks.values() for epoch in trace.diet.epochs.values())
        return any(epoch.closed is not None and epoch.closed.is_cut for epoch in epochs)
