"""How the runs were set up: what differs between them, and all of it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

from abreast.report import wording
from abreast.report.limits import Limits
from abreast.report.reading.record import Record
from abreast.report.reading.story import Story

_DEEPEST = 8
_Path = tuple[str, ...]


@dataclass(frozen=True)
class Difference:
    group: str
    name: str
    cells: list[tuple[str, bool]]
    """Each run's value, and whether it is unlike the first run's."""


@dataclass(frozen=True)
class Config:
    differences: list[Difference]
    whole: list[dict[str, list[tuple[str, str]]]]
    """For each run, the names and values of each group."""
    notes: list[str]


def config(stories: list[Story], limits: Limits) -> Config:
    # Only a finished run records its batch size, and its absence from another is no difference.
    compare_batches = all(story.record.summary for story in stories)
    setups = [_setup(story.record, compare_batches) for story in stories]
    paths = list(dict.fromkeys(path for setup in setups for path in setup))
    differing = [path for path in paths if len({setup.get(path) for setup in setups}) > 1]
    differing.sort(key=lambda path: ("config", "settings", "environment").index(path[0]))

    def shown(value: str) -> str:
        return wording.line(value, limits.value_characters)

    def cells(path: _Path) -> list[tuple[str, bool]]:
        return [(shown(setup.get(path, wording.ABSENT)), setup.get(path) != setups[0].get(path)) for setup in setups]

    notes, whole = [], []
    if len(differing) > limits.keys:
        notes.append(f"Left out: {wording.plural(len(differing) - limits.keys, 'more difference')}.")
    for story, setup in zip(stories, setups, strict=True):
        groups = {group: [path for path in setup if path[0] == group] for group in ("config", "settings")}
        whole.append(
            {
                group: [(shown(_name(path)), shown(setup[path])) for path in members[: limits.keys]]
                for group, members in groups.items()
                if members
            }
        )
        if left_out := sum(len(members[limits.keys :]) for members in groups.values()):
            notes.append(f"Left out of {story.label}: {wording.plural(left_out, 'more key')}.")
    if any(len(value) > limits.value_characters for setup in setups for value in setup.values()):
        notes.append(f"Values are compared whole, but cut to {limits.value_characters:,} characters.")
    differences = [Difference(path[0], shown(_name(path)), cells(path)) for path in differing[: limits.keys]]
    return Config(differences, whole, notes)


def _setup(record: Record, with_batches: bool) -> dict[_Path, str]:
    attempt = record.latest
    batches = {name: record.summary[name] for name in ("size", "micro") if with_batches and name in record.summary}
    environment = {
        "workers": attempt.workers,
        "transport": attempt.transport,
        "git": {"commit": attempt.commit, "dirty": attempt.dirty} if attempt.commit else None,
        **{name: version for name, version in attempt.versions.items() if name not in record.settings},
    }
    groups = {
        "config": record.config,
        "settings": record.settings | batches,
        "environment": {name: value for name, value in environment.items() if value},
    }
    return dict(pair for group, value in groups.items() if value not in (None, {}) for pair in _flat((group,), value))


def _flat(path: _Path, value: object) -> Iterator[tuple[_Path, str]]:
    if isinstance(value, dict) and value and len(path) < _DEEPEST:
        for name, item in value.items():
            yield from _flat((*path, name), item)
    else:
        # As JSON, so that the text "1" is seen to differ from the number.
        yield path, json.dumps(value, ensure_ascii=False, sort_keys=True)


def _name(path: _Path) -> str:
    return ".".join(path[1:] or path)
