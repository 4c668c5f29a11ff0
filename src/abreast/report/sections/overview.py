"""The runs' figures side by side, and the facts about each."""

import shlex
from collections import Counter

from abreast.report import wording
from abreast.report.run_data import Limits, RunData
from abreast.report.sections.curves import metric_names
from abreast.rundir.fields import as_count, as_number, as_text
from abreast.rundir.formats import JsonObject
from abreast.rundir.run_info import RunInfo

_MAIN_METRICS = 4
_MONOSPACED = ("Command", "Directory", "Folder", "Git", "Last checkpoint", "Weights SHA-256", "Id")


def build(runs: list[RunData], limits: Limits) -> dict[str, object]:
    columns = _columns(runs)
    overviews = [
        {
            "key": run.key,
            "state": run.info.state,
            "comment": wording.shorten(run.info.comment, limits.text_characters),
            "error": wording.shorten(run.info.last_attempt.error, limits.text_characters),
            "problems": [wording.line(problem, Limits.value_characters) for problem in run.problems],
            "figures": [wording.line(cells[run.key]) for _, cells in columns],
            "facts": _facts(run.info, limits),
        }
        for run in runs
    ]
    headings = [wording.line(heading, 40) for heading, _ in columns]
    return {"headings": headings, "runs": overviews, "monospaced": _MONOSPACED}


def _columns(runs: list[RunData]) -> list[tuple[str, list[str]]]:
    infos, timings = [run.info for run in runs], [run.timing for run in runs]
    steps = [wording.progress(info.steps, None if info.state == "finished" else info.total_steps) for info in infos]
    columns = [("Steps", steps)]
    for name in wording.main_metrics(metric_names(runs), _MAIN_METRICS):
        metrics = [run.history.metrics.get(name) for run in runs]
        columns.append((name, [wording.number(metric.last if metric else None) for metric in metrics]))
    columns += [
        ("Samples", [wording.amount(info.samples) for info in infos]),
        ("Tokens", [wording.amount(info.tokens or None) for info in infos]),
        ("Training time", [wording.duration(timing.seconds or None) for timing in timings]),
        ("Samples/s", [wording.amount(each.samples / each.seconds if each.seconds else None) for each in timings]),
        ("Workers", [wording.number(info.last_attempt.workers) for info in infos]),
    ]
    return [(heading, cells) for heading, cells in columns if set(cells) != {wording.ABSENT}]


def _facts(info: RunInfo, limits: Limits) -> dict[str, str]:
    attempt = info.last_attempt
    hosts = Counter(attempt.hosts)
    last_checkpoint, best = info.checkpoints
    facts = {
        "Command": shlex.join(attempt.command),
        "Directory": attempt.directory,
        "Folder": str(info.folder),
        "Git": attempt.commit + (" with uncommitted changes" if attempt.dirty else ""),
        "Versions": wording.some([f"{name} {as_text(value)}" for name, value in attempt.versions.items()]),
        "Hosts": wording.some([f"{host} ({wording.plural(count, 'worker')})" for host, count in hosts.items()]),
        "Began": wording.local_time(info.attempts[0].began) if info.attempts else "",
        "Last active": wording.local_time(info.updated),
        "Best checkpoint": _best(best) if best else "",
        "Last checkpoint": last_checkpoint,
        "Weights SHA-256": as_text(info.summary.get("weights_sha256")),
        "Id": info.id,
    }
    return {name: wording.shorten(value, limits.text_characters) for name, value in facts.items() if value}


def _best(best: JsonObject) -> str:
    value, step = wording.number(as_number(best.get("value"))), wording.number(as_count(best.get("step")))
    return f"{as_text(best.get('metric'))} {value} at step {step}, in {as_text(best.get('checkpoint'))}"
