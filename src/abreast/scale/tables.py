"""Puts a study's results into words and rows, for the terminal and the page alike."""

from typing import NamedTuple

from abreast.report.wording import ABSENT, NOTABLE_LEAD, number, plural
from abreast.scale.results import Document

_SCALING = {
    "strong": "strong scaling: the global batch stays the same",
    "weak": "weak scaling: each worker's work stays the same, so the global batch grows",
    "neither": "neither strong nor weak scaling: see the batch column",
}
PREDICTED = "From measured compute, latency and bandwidth, if every worker had cores or a GPU of its own."


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[str]]
    notes: list[str]


def method(results: Document) -> str:
    repeats = max((point["repeats"] for point in results["points"]), default=0)
    trials = f"the median of {repeats} trials" if repeats > 1 else "one trial"
    how = f"Each point is {trials} of {plural(results['steps'] or 0, 'step')}"
    how += f", after {results['warmup']} to warm up."
    if (scaling := _SCALING.get(results["scaling"])) is None:
        return how
    subject = "The script's own batches amount to" if results["stock_script"] else "This is"
    return f"{subject} {scaling}. {how}"


def speeds(results: Document) -> Table:
    headings = ["workers", "batch", "seconds: min", "mean", "max", "samples/s", "spread", "speed-up", "efficiency"]
    rows, notes = [], set()
    for point in results["points"]:
        spread = "-".join(map(number, point["spread"].values())) if point["repeats"] > 1 else ABSENT
        times = [f"{seconds:.3f}" for seconds in point["seconds"].values()]
        speed = [number(point["samples_per_second"]), spread, f"{point['speedup']:.2f}", f"{point['efficiency']:.0%}"]
        rows.append([_workers(point), number(point["batch"]), *times, *speed])
        if point["lacks"]:
            notes.add(f"* More workers than {point['lacks']}.")
        if point["batch"] is None:
            notes.add("Samples could not be counted, so each worker's batch counts as one.")
        if point["measured_steps"] < 0.9 * results["steps"]:
            notes.add(f"On {point['workers']}, it ended after {point['measured_steps']} steps; seconds are scaled up.")
    return Table(headings, rows, sorted(notes))


def parts(results: Document) -> Table:
    headings = ["workers", "ms/step", "data", "compute", "communication", "waiting", "slowest rank", "peak memory"]
    rows = []
    for point in results["points"]:
        memory = f"{point['peak_bytes'] / 1e6:,.0f} MB"
        memory += f", GPU {point['peak_device_bytes'] / 1e6:,.0f} MB" if point["peak_device_bytes"] else ""
        shares = [f"{share:.0%}" for share in point["shares"].values()]
        slowest = str(point["slowest_rank"]) if has_slow_rank(point) else "none"
        rows.append([_workers(point), number(point["step_seconds"] * 1e3), *shares, slowest, memory])
    return Table(headings, rows, [])


def has_slow_rank(point: Document) -> bool:
    return bool(point["slowest_lead"] > NOTABLE_LEAD)


def predictions(results: Document) -> Table:
    headings = ["link", "workers", "hosts", "ms/step", "communication", "samples/s", "efficiency"]
    rows, notes = [], set()
    for row in results["predictions"]:
        setup = [link_name(row["link_bits_per_second"]), _workers(row), str(row["hosts"])]
        times = [number(row["step_seconds"] * 1e3), f"{row['communication_seconds'] / row['step_seconds']:.0%}"]
        rows.append([*setup, *times, number(row["samples_per_second"]), f"{row['efficiency']:.0%}"])
        if row["lacks"]:
            notes.add(f"* With too few {row['lacks']}, as measured.")
    if not rows:
        notes.add("There is none: it needs a point with enough cores, and two workers that can meet.")
    return Table(headings, rows, sorted(notes))


def link_name(bits_per_second: float | None) -> str:
    if bits_per_second is None:
        return "as measured"
    return f"{bits_per_second / 1e9:g} Gbit/s" if bits_per_second >= 1e9 else f"{bits_per_second / 1e6:g} Mbit/s"


def _workers(point: Document) -> str:
    return f"{'* ' if point['lacks'] else ''}{point['workers']}"
