"""Reads what the probes have recorded in one trial, and arranges it by rank for the rules."""

import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from abreast.check.config import CheckOptions
from abreast.check.history import DataHistory, DataRecord, Epoch
from abreast.check.records import EARLY_STEPS, Checksums, Collective, LoaderOwner, ProcessRank, RandomDraw, TrainingStep

T = TypeVar("T")
StepsByRank = Mapping[int, TrainingStep]
EpochsByRank = Mapping[int, Sequence[Epoch]]

_MAX_RECORDS_OF_A_TYPE = 50_000


def first_of(by_rank: Mapping[int, T]) -> T:
    return next(iter(by_rank.values()))


def _read(path: Path) -> Iterator[Any]:
    """Yield a file's records. The last one may have been cut short by a kill."""
    try:
        with path.open("rb") as file:
            while True:
                yield pickle.load(file)
    except (FileNotFoundError, EOFError, pickle.UnpicklingError):
        return


class ProcessLog:
    """The records of one process. Those that grow with the steps are read from its files as they are needed."""

    def __init__(self, events: Path) -> None:
        self.pid = int(events.stem)
        self.history = DataHistory()
        self._events = events
        self.has_checksums = any(self.checksums())
        self._records: dict[type, list[Any]] = defaultdict(list)
        for record in _read(events):
            if isinstance(record, DataRecord) and not (isinstance(record, RandomDraw) and record.where == "fetch"):
                self.history.add(record)
            else:
                self._records[type(record)][_MAX_RECORDS_OF_A_TYPE:] = [record]  # Past the limit, it replaces the last.
        self.history.assign_batches()
        self._records[RandomDraw] += self.history.draws

    def all(self, record_type: type[T]) -> list[T]:
        return self._records[record_type]

    def steps(self) -> Iterator[TrainingStep]:
        return _read(self._events.with_suffix(".steps"))

    def calls(self) -> Iterator[Collective]:
        return _read(self._events.with_suffix(".calls"))

    def checksums(self) -> Iterator[Checksums]:
        return _read(self._events.with_suffix(".checksums"))


class JobEnd(NamedTuple):
    how: Literal["finished", "failed", "stopped", "timed out", "interrupted"]
    status: int | None = None  # It is None if the job did not end by itself.
    report: str = ""  # The launcher's explanation of a failure.


class Observations:
    def __init__(self, folder: Path, options: CheckOptions, ending: JobEnd) -> None:
        self.options = options
        self.ending = ending
        self.single_worker: Observations | None = None  # The trial on 1 worker, if there was one.
        self.processes = [ProcessLog(path) for path in sorted(folder.glob("*.events"), key=lambda path: int(path.stem))]
        by_pid = {log.pid: log for log in self.processes}
        candidates: dict[int, list[ProcessLog]] = defaultdict(list)
        for log in self.processes:
            if (owners := log.all(LoaderOwner)) and owners[0].pid in by_pid:
                by_pid[owners[0].pid].all(RandomDraw).extend(log.all(RandomDraw))
            elif log.all(ProcessRank):
                candidates[log.all(ProcessRank)[-1].rank].append(log)
        # A script that starts its own workers has the launcher's rank too, and may start them more than once.
        self.ranks = {rank: max(logs, key=_training_done) for rank, logs in sorted(candidates.items())}
        self.trainers = {rank: log for rank, log in self.ranks.items() if log.history.passes}  # They ran a backward.
        self.uses_library = any(log.has_checksums for log in self.ranks.values())
        self.early_steps = list(islice(self.steps(), EARLY_STEPS))
        self.loads_at_random = any(draw.where == "fetch" for draw in self.from_all_processes(RandomDraw))
        ends = [epoch.end for log in self.ranks.values() for epoch in log.history.epochs.values() if epoch.end]
        self.was_shortened = any(end.is_cut for end in ends)

    @property
    def alone(self) -> ProcessLog | None:
        """The records of a plain script on 1 worker, if it has trained there."""
        trainers = self.single_worker.trainers if self.single_worker else {}
        return first_of(trainers) if len(trainers) == 1 else None

    def steps(self) -> Iterator[StepsByRank]:
        """Yield the steps that all training ranks have made."""
        for steps in zip(*(log.steps() for log in self.trainers.values()), strict=False):
            yield dict(zip(self.trainers, steps, strict=True))

    def from_all_processes(self, record_type: type[T]) -> list[T]:
        return [record for log in self.processes for record in log.all(record_type)]

    @cached_property
    def training_loaders(self) -> list[EpochsByRank]:
        """The epochs at each line where every rank trains from a loader."""
        by_rank = {rank: log.history.by_line(training=True) for rank, log in self.trainers.items()}
        lines = [site for site in next(iter(by_rank.values()), {}) if all(site in own for own in by_rank.values())]
        return [{rank: own[site] for rank, own in by_rank.items()} for site in lines]


def _training_done(log: ProcessLog) -> tuple[int, int]:
    return log.history.passes or log.has_checksums, log.all(ProcessRank)[-1].world_size or 0
