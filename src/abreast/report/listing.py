"""Runs in brief, for `abreast runs`."""

from dataclasses import dataclass, field
from pathlib import Path

from abreast.errors import UsageError
from abreast.report.reading.finding import find_runs
from abreast.report.reading.record import UNREADABLE, read_record


@dataclass(frozen=True)
class Entry:
    """Its fields are the keys of `abreast runs --json`."""

    path: str
    name: str
    id: str | None = None
    comment: str | None = None
    state: str = UNREADABLE
    error: str | None = None
    steps: int | None = None
    total_steps: int | None = None
    workers: int | None = None
    attempts: int | None = None
    began: float | None = None
    updated: float | None = None
    metrics: dict[str, float | str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def list_runs(roots: list[Path]) -> list[Entry]:
    """The most recently active first."""
    return sorted(map(_entry, find_runs(roots)), key=lambda entry: (-(entry.updated or 0), entry.path))


def _entry(folder: Path) -> Entry:
    try:
        record = read_record(folder)
    except UsageError as error:
        return Entry(str(folder), folder.absolute().name, problems=[str(error)])
    return Entry(
        path=str(folder),
        name=record.name,
        id=record.id or None,
        comment=record.comment or None,
        state=record.state,
        error=record.latest.error or None,
        steps=record.steps,
        total_steps=record.total_steps,
        workers=record.latest.workers,
        attempts=None if record.state == UNREADABLE else len(record.attempts),
        began=record.attempts[0].began if record.attempts else None,
        updated=record.updated,
        metrics=record.metrics,
        problems=record.problems,
    )
