"""Writes a study as JSON, as CSV and as a Chrome trace. The tables and the page are made from the JSON."""

import csv
import io
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from abreast._utils import cores
from abreast.scale.bottlenecks import find_bottlenecks
from abreast.scale.measurement import PARTS, split_collectives
from abreast.scale.prediction import Prediction
from abreast.scale.study import ScalingPoint, Study

Document = dict[str, Any]


def document(study: Study, predictions: Sequence[Prediction]) -> Document:
    options, measured = study.options, bool(study.points)
    return {
        "command": [options.target, *options.arguments],
        "stock_script": study.info.is_stock if measured else None,
        "scaling": study.scaling,
        "steps": study.steps,
        "warmup": options.warmup,
        "cores": cores.count(),
        "hosts": list(options.hosts),
        "gradient_bytes": study.info.gradient_bytes if measured else None,
        "points": [_point(study, point) for point in study.points],
        "failed": [{"workers": point.workers, "error": point.error} for point in study.failed],
        "verdict": [bottleneck._asdict() for bottleneck in find_bottlenecks(study)] if measured else [],
        "links": {name: link._asdict() for name, link in study.links.items()},
        "predictions": [prediction._asdict() for prediction in predictions],
    }


def _point(study: Study, point: ScalingPoint) -> Document:
    trial, speed = point.typical, point.typical.samples_per_second
    speeds = [repeat.samples_per_second for repeat in point.trials]
    seconds = (trial.ranks.sum(axis=1) * (study.steps or 1)).tolist()
    return {
        "workers": point.workers,
        "batch": trial.batch if trial.counts_samples else None,
        "seconds": {"min": min(seconds), "mean": fmean(seconds), "max": max(seconds)},
        "step_seconds": trial.step_seconds,
        "samples_per_second": speed,
        "spread": {"min": min(speeds), "max": max(speeds)},
        "speedup": study.speedup(speed),
        "efficiency": study.efficiency(speed, point.workers),
        "shares": dict(zip(PARTS, trial.shares, strict=True)),
        "peak_bytes": max(info.peak_bytes for info in trial.info),
        "peak_device_bytes": max(info.peak_device_bytes for info in trial.info),
        "slowest_rank": trial.slowest_rank,
        "slowest_lead": trial.slowest_lead,
        "slowest_host": trial.info[trial.slowest_rank].host,
        "lacks": point.lacks,
        "repeats": len(point.trials),
        "measured_steps": len(trial.steps),
        "ranks": [dict(zip(PARTS, own, strict=True)) for own in trial.ranks.tolist()],
    }


def as_csv(results: Document) -> str:
    rows = []
    for point in results["points"]:
        row: dict[str, object] = {}
        for key, value in point.items():
            if isinstance(value, dict):
                row |= {f"{key}_{part}": number for part, number in value.items()}
            elif key != "ranks":
                row[key] = value
        rows.append(row)
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]) if rows else ["workers"])
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def trace(study: Study) -> Document:
    """In the trace, each count's typical trial is a process, and its ranks are threads."""
    events: list[Document] = []
    for point in study.points:
        steps, pid = point.typical.steps, point.workers
        hosts = [info.host for info in point.typical.info]  # Each host has a clock of its own.
        origins = {host: min(s.began for s, own in zip(steps[0], hosts, strict=True) if own == host) for host in hosts}
        events.append({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": f"workers: {pid}"}})
        for rank in range(pid):
            events.append({"ph": "M", "name": "thread_name", "pid": pid, "tid": rank, "args": {"name": f"rank {rank}"}})
        for ranks in steps:
            for rank, (step, spans) in enumerate(zip(ranks, split_collectives(ranks), strict=True)):
                # Whole microseconds, so that rounding never lets a span stick out of the one around it.
                for name, *times in [("step", step.began, step.ended), *spans]:
                    ts, end = (round((time - origins[hosts[rank]]) * 1e6) for time in times)
                    if end > ts:
                        events.append({"ph": "X", "name": name, "pid": pid, "tid": rank, "ts": ts, "dur": end - ts})
    return {"traceEvents": events, "displayTimeUnit": "ms"}
