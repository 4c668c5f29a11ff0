"""The files of a run's folder that grow as it trains."""

import contextlib
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from abreast.rundir import formats
from abreast.rundir.digests import DigestWriter
from abreast.rundir.events import Events
from abreast.rundir.formats import JsonObject
from abreast.rundir.jsonl import Lines, LogReader

LogLengths = dict[str, Any]
"""How long the logs were at some moment, as a checkpoint has it."""


class Logs:
    def __init__(self, folder: Path, attempt: int, step: int, lengths: LogLengths) -> None:
        """Opens the files, cut back to the `lengths` that they had at that step."""
        self._folder = folder
        self.history = Lines(folder / formats.HISTORY, lengths.get("history", 0), step)
        self.timing = Lines(folder / formats.TIMING, None)
        self.digests = DigestWriter(folder)
        self.events = Events(folder / formats.EVENTS, attempt, step, lengths.get("events", {}))
        self._layers: Lines | None = None
        if (folder / formats.LAYERS).exists():
            self._layers = Lines(folder / formats.LAYERS, lengths.get("layers", 0), step)

    def describe_gaps(self, lengths: LogLengths) -> list[str]:
        """Say which of the logs that have just been opened are shorter than `lengths`, or were missing."""
        found = self.lengths()
        gaps = []
        for key, name in [("history", formats.HISTORY), ("layers", formats.LAYERS)]:
            if found[key] < lengths.get(key, 0):
                rows = LogReader(self._folder / name).tail() if found[key] else []
                end = f", and ends at step {rows[-1].get('step')}" if rows else ""
                gaps.append(f"{name} has {found[key]:,} of its {lengths[key]:,} lines{end}")
        events = lengths.get("events", {})
        if missing := sum(nbytes - found["events"].get(name, 0) for name, nbytes in events.items()):
            gaps.append(
                f"the event files in {formats.EVENTS}/ lack {missing:,} of their {sum(events.values()):,} bytes"
            )
        return gaps

    @property
    def layers(self) -> Lines:
        self._layers = self._layers or Lines(self._folder / formats.LAYERS, 0)
        return self._layers

    def lengths(self) -> LogLengths:
        self.events.flush()
        layers = self._layers.count if self._layers else 0
        return {"history": self.history.count, "layers": layers, "events": dict(self.events.lengths)}

    def sync(self) -> None:
        self.history.sync()
        self.digests.sync()
        if self._layers is not None:
            self._layers.sync()

    def close(self) -> None:
        for file in (self.history, self.timing, self.digests, self._layers, self.events):
            if file is not None:
                with contextlib.suppress(OSError):
                    file.close()


def complete(
    folder: Path,
    attempt: int,
    earlier: LogLengths,
    earlier_step: int,
    kept: Sequence[JsonObject],
    added: Sequence[JsonObject],
    step: int,
) -> LogLengths:
    """Brings the logs of a writer that has died to the end of `step`, and returns their lengths.

    After the `earlier` lengths, the history's lines `kept` stay, and `added` follow. The events since then are written
    again, because their writer had kept the last ones in memory.
    """
    with contextlib.ExitStack() as files:
        history = Lines(folder / formats.HISTORY, earlier.get("history", 0) + len(kept), step)
        files.callback(history.close)
        for line in added:
            history.append(formats.plain(line))
        history.sync()
        rows = chain.from_iterable(LogReader(folder / formats.LAYERS).blocks())
        layers = [row for row in islice(rows, earlier.get("layers", 0), None) if row["step"] <= step]
        events = Events(folder / formats.EVENTS, attempt, earlier_step, earlier.get("events", {}))
        files.callback(events.close)
        for row in sorted([*kept, *added, *layers], key=lambda row: row["step"]):
            events.write(row["step"], _numbers(row["values"]) if "values" in row else _numbers(layer_scalars(row)))
        return {"history": history.count, "layers": earlier.get("layers", 0) + len(layers), "events": events.lengths}


def layer_scalars(row: JsonObject) -> dict[str, float]:
    """A line of the layers' log, as TensorBoard shows it."""
    return {
        f"{kind}/{name}/{statistic}": value
        for kind, layers in row.items()
        if kind != "step"
        for name, values in layers.items()
        for statistic, value in zip(("mean", "std", "max"), values, strict=True)
    }


def _numbers(values: JsonObject) -> JsonObject:
    """Strict JSON has these three as text."""
    return {name: float(one) if one in ("NaN", "Infinity", "-Infinity") else one for name, one in values.items()}
