"""A study's results in words and rows, for the terminal and the page alike."""

from typing import NamedTuple

from abreast.report.wording import ABSENT, number, plural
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
    how = f"Each point is the median of {plural(repeats, 'trial')} of {plural(results['steps'] or 0, 'step')}"
    how += f", after {results['warmup']} to warm up."
    if (scaling := _SCALING.get(results["scaling"])) is None:
        return how
    return (
        f"The script's own batches amount to {scaling}. {how}"
        if results["stock_script"]
        else f"This is {scaling}. {how}"
    )


def speeds(results: Document) -> Table:
    headings = ["workers", "batch", "seconds: min", "mean", "max", "samples/s", "spread", "speed-up", "efficiency"]
    rows, notes = [], set()
    for point in results["points"]:
        spread = (
            f"{number(point['spread']['min'])}-{number(point['spread']['max'])}" if point["repeats"] > 1 else ABSENT
        )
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
        slowest = str(point["slowest_rank"]) if point["workers"] > 1 else ABSENT
        rows.append([_workers(point), number(point["step_seconds"] * 1e3), *shares, slowest, memory])
    return Table(headings, rows, [])


def predictions(results: Document) -> Table:
    rows = [
        [
            link_name(one["link_bits_per_second"]),
            _workers(one),
            str(one["hosts"]),
            number(one["step_seconds"] * 1e3),
            f"{one['communication_seconds'] / one['step_seconds']:.0%}",
            number(one["samples_per_second"]),
            f"{one['efficiency']:.0%}",
        ]
        for one in results["predictions"]
    ]
    notes = [] if rows else ["There is none: it needs a point with enough cores, and two workers that can meet."]
    notes += sorted({f"* With too few {one['lacks']}, as measured." for one in results["predictions"] if one["lacks"]})
    return Table(["link", "workers", "hosts", "ms/step", "communication", "samples/s", "efficiency"], rows, notes)


def link_name(bits_per_second: float | None) -> str:
    if bits_per_second is None:
        return "as measured"
    return f"{bits_per_second / 1e9:g} Gbit/s" if bits_per_second >= 1e9 else f"{bits_per_second / 1e6:g} Mbit/s"


def _workers(point: Document) -> str:
    return f"{'* ' if point['lacks'] else ''}{point['workers']}"
