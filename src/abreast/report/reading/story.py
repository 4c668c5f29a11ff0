"""All that the folders of some runs tell."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from abreast.report import wording
from abreast.report.reading.checkpoints import Checkpoints, read_checkpoints
from abreast.report.reading.history import History, read_history
from abreast.report.reading.layers import Layers, read_layers
from abreast.report.reading.record import Record, read_record
from abreast.report.reading.timing import Timing, read_timing

_LABEL_CHARACTERS = 60


@dataclass(frozen=True)
class Story:
    key: int
    """Its place among the runs, which gives it its colour."""
    label: str
    """Its name, made unlike the others'."""
    record: Record
    checkpoints: Checkpoints
    history: History
    timing: Timing
    layers: Layers

    @property
    def problems(self) -> list[str]:
        return self.record.problems + self.history.problems + self.timing.problems + self.layers.problems


def read_stories(folders: list[Path]) -> list[Story]:
    records = [read_record(folder) for folder in folders]
    return [
        Story(
            key, label, record, read_checkpoints(record), read_history(folder), read_timing(folder), read_layers(folder)
        )
        for key, (folder, record, label) in enumerate(zip(folders, records, _labels(records), strict=True))
    ]


def _labels(records: list[Record]) -> list[str]:
    names = [wording.line(record.name, _LABEL_CHARACTERS) for record in records]
    paths = [Path(os.path.abspath(record.folder)) for record in records]
    labels = list(names)
    for index, (name, path) in enumerate(zip(names, paths, strict=True)):
        namesakes = [other for other_name, other in zip(names, paths, strict=True) if other_name == name]
        if len(namesakes) > 1:
            own_part = path.relative_to(os.path.commonpath(namesakes))
            parts = own_part.parts[:-1] if own_part.name == name else own_part.parts
            labels[index] = f"{name} ({wording.line('/'.join(parts) or path.parent.name, _LABEL_CHARACTERS)})"
    counts = Counter(labels)
    return [label if counts[label] == 1 else f"{label} #{index + 1}" for index, label in enumerate(labels)]
