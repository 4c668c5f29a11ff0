"""The page that `abreast report` writes."""

from collections import defaultdict
from pathlib import Path

from abreast.errors import UsageError
from abreast.report import wording
from abreast.report.charts import LegendEntry
from abreast.report.page import render_page
from abreast.report.run_data import MOST_BYTES, MOST_RUNS, Limits, RunData, read_runs
from abreast.report.sections import attempts, config, curves, layers, overview, ranks, samples
from abreast.report.sections.steps import NotableSteps
from abreast.rundir import formats
from abreast.rundir.discovery import find_runs, is_run


def runs_page(paths: list[Path]) -> tuple[bytes, list[str]]:
    """Return the page and the runs' problems. A path that is not a run stands for the runs below it."""
    folders = _folders(paths)
    notes = []
    if beyond := folders[MOST_RUNS:]:
        notes.append(f"Left out, beyond the first {MOST_RUNS} runs: {wording.some(list(map(str, beyond)))}.")
    runs = read_runs(folders[:MOST_RUNS])
    notable, limits = NotableSteps(runs), Limits()
    page = _render(runs, notable, limits, notes)
    # Escaping can make text ten times as long, so only the page itself tells whether it fits.
    while len(page) > MOST_BYTES and limits.tightened(len(page)) != limits:
        limits = limits.tightened(len(page))
        page = _render(runs, notable, limits, notes)
    return page, notes + [f"{run.label}: {problem}" for run in runs for problem in run.problems]


def _folders(paths: list[Path]) -> list[Path]:
    folders: dict[Path, Path] = {}
    for path in paths:
        found = [path] if is_run(path) else find_runs([path])
        if not found:
            raise UsageError(
                f"{path} holds no run: no {formats.RUN} of abreast's is in or below it. `abreast runs` finds runs."
            )
        for folder in found:
            folders.setdefault(folder.resolve(), folder)
    return list(folders.values())


def _render(runs: list[RunData], notable: NotableSteps, limits: Limits, alerts: list[str]) -> bytes:
    notes: dict[str, list[str]] = defaultdict(list)
    attempt_rows = attempts.build(runs, limits, notes["attempts"])
    marks = [attempts.restarts(attempt_rows, run.key) + notable.marks(run.key) for run in runs]
    return render_page(
        "runs.html",
        title=runs[0].label if len(runs) == 1 else f"{len(runs)} runs compared",
        keys=[LegendEntry(run.label, marks[run.key]) for run in runs],
        assets=["runs.css", "layers.js", "samples.js"],
        alerts=alerts,
        notes=notes,
        overview=overview.build(runs, limits),
        curves=curves.build(runs, limits, notes["curves"]),
        partings=notable.partings,
        spikes=notable.spikes,
        config=config.build(runs, limits, notes["config"]),
        ranks=ranks.build(runs, limits, notes["ranks"]),
        layers=layers.build(runs, limits, notes["layers"]),
        samples=samples.build(runs, limits, notes["samples"]),
        attempts=attempt_rows,
    )
