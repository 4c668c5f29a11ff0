"""Where each rank's time went, and which rank the others wait for."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from abreast.report import wording
from abreast.report.charts import evenly
from abreast.report.run_data import MOST_WORKER_COUNTS, Limits, RunData
from abreast.report.wording import NOTABLE_LEAD
from abreast.rundir.log_contents import TIME_PARTS

_OWN_WORK = [TIME_PARTS.index("data"), TIME_PARTS.index("compute")]


def build(runs: list[RunData], limits: Limits, notes: list[str]) -> list[dict[str, Any]]:
    panels = []
    for run in runs:
        timed = [seconds for seconds in run.timing.seconds_by_workers.values() if seconds.any()]
        panels += [_panel(run, seconds, limits) for seconds in timed[-MOST_WORKER_COUNTS:]]
        if earlier := timed[:-MOST_WORKER_COUNTS]:
            counts = wording.some([str(len(seconds)) for seconds in earlier])
            notes.append(f"Left out of {run.label}: earlier attempts with {counts} workers.")
    if any(panel["workers"] > limits.ranks for panel in panels):
        notes.append(f"Of more than {limits.ranks} ranks, the slowest and an even spread of the rest are shown.")
    return panels


def _panel(run: RunData, seconds: NDArray[np.float64], limits: Limits) -> dict[str, Any]:
    """Sum up the attempts of one run that had the same number of workers, since only their ranks compare."""
    workers = len(seconds)
    work = seconds[:, _OWN_WORK].sum(axis=1)
    # A slow rank that is given fewer micro-batches takes no longer than the others.
    slowdowns = run.timing.slowdowns_by_workers.get(workers, np.ones(workers))
    order = np.argsort(-work * slowdowns, kind="stable").tolist()
    slowest = order[0]
    verdict, is_notable = "", False
    if workers > 1:
        usual = float(np.median(work[order[1:]]))
        is_notable = work[slowest] > usual * (1 + NOTABLE_LEAD)
        verdict = f"Even: the slowest, rank {slowest}, is within {NOTABLE_LEAD:.0%} of the others."
        if (slowdown := slowdowns[slowest] / np.median(slowdowns[order[1:]])) > 1 + NOTABLE_LEAD:
            is_notable = True
            verdict = (
                f"Rank {slowest} is slowest: on average, a micro-batch took it {slowdown:.2g} times as long as a "
                "typical other rank, so it was given fewer."
            )
        elif is_notable:
            verdict = (
                f"Rank {slowest} is slowest: {wording.duration(work[slowest])} in data and compute, against "
                f"{wording.duration(usual)} for a typical other rank."
            )
    hosts = next((attempt.hosts for attempt in reversed(run.info.attempts) if len(attempt.hosts) == workers), [])
    half = limits.ranks // 2
    bars = []
    for rank in sorted(order[:half] + evenly(order[half:], limits.ranks - half)):
        host = hosts[rank] if len(set(hosts)) > 1 else ""
        by_part = dict(zip(TIME_PARTS, seconds[rank].tolist(), strict=True))
        bars.append({"number": rank, "host": host, "seconds": by_part, "is_slowest": is_notable and rank == slowest})
    shares = dict(zip(TIME_PARTS, (seconds.sum(axis=0) / seconds.sum()).tolist(), strict=True))
    longest = float(seconds.sum(axis=1).max())
    return {"key": run.key, "workers": workers, "ranks": bars, "longest": longest, "shares": shares, "verdict": verdict}
