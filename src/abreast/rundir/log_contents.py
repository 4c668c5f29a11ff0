"""What the rows of the three logs hold. Rows that do not follow the format are counted as bad lines and skipped."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from abreast.rundir import formats
from abreast.rundir.fields import LARGEST_COUNT, as_amount, as_count, as_list, as_mapping, as_number
from abreast.rundir.jsonl import LogReader

LAYER_KINDS = ("gradient", "parameter", "activation")
LAYER_STATISTICS = ("mean", "standard deviation", "largest magnitude")
TIME_PARTS = ("data", "compute", "communication", "waiting")
_STEP_AND_LOSS = re.compile(rb'{"step": (\d{1,18}), [^{\n]{0,80}"smoothed_loss": (-?\d+\.\d+(?:e[+-]\d+)?), "values"')


@dataclass
class HistoryColumn:
    """The values that one block of the history has under one name."""

    name: str | None
    """None stands for the smoothed loss, since a user may log under any name."""
    steps: list[int]
    numbers: list[float]
    texts: list[tuple[int, str]]


@dataclass
class TimingTotals:
    seconds: float = 0.0
    samples: float = 0.0
    throughput: dict[int, float] = field(default_factory=dict)
    """Samples a second, by step. Where steps were done again, the later attempt counts."""
    seconds_by_workers: dict[int, NDArray[np.float64]] = field(default_factory=dict)
    """For each worker count, the latest last, an array of ranks by `TIME_PARTS`."""
    slowdowns_by_workers: dict[int, NDArray[np.float64]] = field(default_factory=dict)
    """For each worker count, the ranks' mean slowdowns, which are 1 while micro-batches were not dealt by speed."""
    last_seen: dict[int, tuple[int, float | None]] = field(default_factory=dict)
    """Each attempt's last step and time, which is all that is known of the end of one that was killed."""


class RunLogReader:
    def __init__(self, folder: Path) -> None:
        self._history = LogReader(folder / formats.HISTORY)
        self._timing = LogReader(folder / formats.TIMING)
        self._layers = LogReader(folder / formats.LAYERS)

    @property
    def problems(self) -> list[str]:
        return self._history.problems + self._timing.problems + self._layers.problems

    def history(self) -> Iterator[HistoryColumn]:
        for rows in self._history.blocks():
            # This loop runs once for every value ever logged, so it only collects steps and values, alternately.
            columns: dict[str | None, list[Any]] = defaultdict(list)
            smoothed_loss = columns[None]
            previous_step = None
            for row in rows:
                step, values = row.get("step"), row.get("values")
                if type(step) is not int or not 0 <= step < LARGEST_COUNT:
                    step = as_count(step)
                if step is None or type(values) is not dict:
                    self._history.bad_lines += 1
                    continue
                for name, value in values.items():
                    columns[name] += step, value
                if step != previous_step:
                    smoothed_loss += step, row.get("smoothed_loss")
                    previous_step = step
            for name, column in columns.items():
                yield _split_by_type(name, column[::2], column[1::2])

    def smoothed_losses(self, first_step: int, last_step: int) -> dict[int, float]:
        """By step, for those at which anything was logged."""
        found = {}
        for step, loss in chain.from_iterable(self._history.pairs(_STEP_AND_LOSS, ("step", "smoothed_loss"))):
            if type(step) is int and type(loss) is float and first_step <= step:
                if step > last_step:
                    break
                found[step] = loss
        return found

    def layer_rows(self, count: int) -> tuple[dict[int, formats.JsonObject], bool]:
        """Return rows for `layer_statistics` by step, and whether the file was so large that about `count` are all."""
        by_step = {}
        for row in self._layers.skim(count):
            step = as_count(row.get("step"))
            if step is None:
                self._layers.bad_lines += 1
            else:
                by_step[step] = row
        return by_step, self._layers.skimmed

    def timing(self) -> TimingTotals:
        totals = TimingTotals()
        excess: dict[int, Any] = defaultdict(float)
        for row in chain.from_iterable(self._timing.blocks()):
            step, attempt = as_count(row.get("step")), as_count(row.get("attempt"))
            seconds, samples = as_amount(row.get("seconds")), as_amount(row.get("samples"))
            ranks = _seconds_by_rank(row.get("ranks"))
            if step is None or attempt is None or seconds is None or samples is None or ranks is None:
                self._timing.bad_lines += 1
                continue
            totals.last_seen[attempt] = step, as_amount(row.get("time"))
            totals.seconds_by_workers[len(ranks)] = totals.seconds_by_workers.pop(len(ranks), 0.0) + ranks
            slowdowns = list(map(as_amount, as_list(row.get("slowdowns"))))
            if len(slowdowns) == len(ranks):
                excess[len(ranks)] += (np.array([one or 1.0 for one in slowdowns]).clip(max=1e6) - 1) * ranks[0].sum()
            totals.seconds += seconds
            totals.samples += samples
            if samples and seconds > 1e-9:
                while next(reversed(totals.throughput), -1) >= step:
                    totals.throughput.popitem()
                totals.throughput[step] = samples / seconds
        for workers, weighted in excess.items():
            totals.slowdowns_by_workers[workers] = 1 + weighted / (totals.seconds_by_workers[workers][0].sum() or 1)
        return totals


def layer_statistics(row: formats.JsonObject, kind: str) -> Iterator[tuple[str, list[float | None]]]:
    """Yield the name and the `LAYER_STATISTICS` of each layer that has them all."""
    for name, triple in as_mapping(row.get(kind)).items():
        numbers = [as_number(value) for value in as_list(triple)]
        if len(numbers) == len(LAYER_STATISTICS) and None not in numbers:
            yield name, numbers


def _split_by_type(name: str | None, steps: list[int], values: list[Any]) -> HistoryColumn:
    if set(map(type, values)) <= {float, int}:
        with contextlib.suppress(OverflowError):
            return HistoryColumn(name, steps, list(map(float, values)), [])
    column = HistoryColumn(name, [], [], [])
    for step, value in zip(steps, values, strict=True):
        if (number := as_number(value)) is not None:
            column.steps.append(step)
            column.numbers.append(number)
        elif isinstance(value, str):
            column.texts.append((step, value))
    return column


def _seconds_by_rank(value: object) -> NDArray[np.float64] | None:
    try:
        seconds = np.array(value, np.float64)
    except (TypeError, ValueError, OverflowError):
        return None
    # A part that is found by subtraction can come out a little below zero.
    return seconds.clip(0) if seconds.shape[1:] == (len(TIME_PARTS),) and (abs(seconds) < 1e30).all() else None
