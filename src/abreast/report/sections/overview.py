"""The runs' figures side by side, and the facts about each."""

import shlex
from collections import Counter
from dataclasses import dataclass

from abreast.report import wording
from abreast.report.limits import Limits
from abreast.report.reading.fields import as_count, as_number, as_text
from abreast.report.reading.files import Row
from abreast.report.reading.record import Record
from abreast.report.reading.story import Story
from abreast.report.sections.curves import metric_names

_HEADLINE_METRICS = 4


@dataclass(frozen=True)
class Fact:
    name: str
    value: str
    is_code: bool = False


@dataclass(frozen=True)
class Run:
    key: int
    state: str
    comment: str
    error: str
    problems: list[str]
    figures: list[str]
    facts: list[Fact]


@dataclass(frozen=True)
class Overview:
    headings: list[str]
    runs: list[Run]


def overview(stories: list[Story], limits: Limits) -> Overview:
    columns = _columns(stories)
    runs = [
        Run(
            key=story.key,
            state=story.record.state,
            comment=wording.text(story.record.comment, limits.text_characters),
            error=wording.text(story.record.latest.error, limits.text_characters),
            problems=[wording.line(problem, Limits.value_characters) for problem in story.problems],
            figures=[wording.line(cells[story.key]) for _, cells in columns],
            facts=_facts(story, limits),
        )
        for story in stories
    ]
    return Overview([wording.line(heading, 40) for heading, _ in columns], runs)


def _columns(stories: list[Story]) -> list[tuple[str, list[str]]]:
    records, timings = [story.record for story in stories], [story.timing for story in stories]
    columns = [("Steps", [_steps(record) for record in records])]
    for name in wording.headline(metric_names(stories), _HEADLINE_METRICS):
        metrics = [story.history.metrics.get(name) for story in stories]
        columns.append((name, [wording.number(metric.last if metric else None) for metric in metrics]))
    columns += [
        ("Samples", [wording.amount(record.samples) for record in records]),
        ("Tokens", [wording.amount(record.tokens or None) for record in records]),
        ("Time", [wording.duration(timing.seconds or None) for timing in timings]),
        ("Samples/s", [wording.amount(each.samples / each.seconds if each.seconds else None) for each in timings]),
        ("Workers", [wording.number(record.latest.workers) for record in records]),
    ]
    return [(heading, cells) for heading, cells in columns if set(cells) != {wording.ABSENT}]


def _steps(record: Record) -> str:
    return wording.progress(record.steps, None if record.state == "finished" else record.total_steps)


def _facts(story: Story, limits: Limits) -> list[Fact]:
    record = story.record
    attempt, hosts = record.latest, Counter(record.latest.hosts)
    facts = [
        Fact("Command", shlex.join(attempt.command), is_code=True),
        Fact("Directory", attempt.directory, is_code=True),
        Fact("Folder", str(record.folder), is_code=True),
        Fact("Git", attempt.commit + (" with uncommitted changes" if attempt.dirty else ""), is_code=True),
        Fact("Versions", wording.some([f"{name} {as_text(value)}" for name, value in attempt.versions.items()])),
        Fact("Hosts", wording.some([f"{host} ({wording.plural(count, 'worker')})" for host, count in hosts.items()])),
        Fact("Began", wording.moment(record.attempts[0].began) if record.attempts else ""),
        Fact("Last active", wording.moment(record.updated)),
        Fact("Best checkpoint", _best(story.checkpoints.best)),
        Fact("Last checkpoint", story.checkpoints.last, is_code=True),
        Fact("Weights SHA-256", as_text(record.summary.get("weights_sha256")), is_code=True),
        Fact("Id", record.id, is_code=True),
    ]
    return [
        Fact(fact.name, wording.text(fact.value, limits.text_characters), fact.is_code) for fact in facts if fact.value
    ]


def _best(best: Row) -> str:
    if not best:
        return ""
    value, step = wording.number(as_number(best.get("value"))), wording.number(as_count(best.get("step")))
    return f"{as_text(best.get('metric'))} {value} at step {step}, in {as_text(best.get('checkpoint'))}"
