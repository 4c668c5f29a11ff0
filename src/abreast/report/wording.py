"""Formats numbers, times and users' text for people to read."""

import json
import math
import re
from collections.abc import Collection
from datetime import datetime
from itertools import islice, pairwise

from abreast.errors import printable

NOTABLE_LEAD = 0.05
"""A smaller lead of one rank over the others is noise, and to blame it for that would mislead."""
ABSENT = "\N{EN DASH}"
NAME_CHARACTERS = 120
_NEITHER_SPACE_NOR_JOINER = re.compile(r"[^\xa0\u2000-\u200a\u200c\u200d\u202f\u3000]+")
_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


def visible(value: str) -> str:
    """Escape as `printable` does, but keep the spaces and joiners that many scripts and emoji are written with."""
    return _NEITHER_SPACE_NOR_JOINER.sub(lambda match: printable(match[0]), value)


def shorten(value: str, most: int) -> str:
    return visible(value if len(value) <= most else f"{value[: most - 1]}…")


def line(value: str, most: int = NAME_CHARACTERS) -> str:
    """Make text safe for one line of a terminal. It is cut in the middle, since long names differ at their ends."""
    if len(value) > most:
        value = f"{value[: most // 2]}…{value[len(value) - (most - 1) // 2 :]}"
    return printable(value).replace("\n", "\\n").replace("\t", "\\t")


def number(value: float | None) -> str:
    if value is None:
        return ABSENT
    if not math.isfinite(value):
        return json.dumps(value)
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def amount(value: float | None) -> str:
    """Write a number, with a suffix from a million on."""
    for suffix, size in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if value is not None and value >= size:
            return f"{value / size:.4g} {suffix}"
    return number(value)


def size(nbytes: float) -> str:
    unit, factor = next((pair for pair in (("GB", 1e9), ("MB", 1e6), ("KB", 1e3)) if nbytes >= pair[1]), ("bytes", 1))
    return f"{number(float(f'{nbytes / factor:.3g}'))} {unit}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def some(names: Collection[str], most: int = 8) -> str:
    shown = ", ".join(line(name) for name in islice(names, most))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def main_metrics(metrics: list[str], most: int) -> list[str]:
    """Choose the loss and the metrics that were first logged last, which tend to be those of the evaluation."""
    loss = ["loss"] if "loss" in metrics else []
    return loss + [name for name in metrics if name != "loss"][len(loss) - most :]


def progress(steps: int, total: int | None) -> str:
    return f"{steps:,}/{total:,}" if total and total >= steps else f"{steps:,}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ABSENT
    for (unit, size), (smaller_unit, smaller) in pairwise(_UNITS):
        if seconds >= size:
            return f"{seconds // size:,.0f} {unit} {seconds % size // smaller:.0f} {smaller_unit}"
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def ago(seconds: float) -> str:
    return next((f"{seconds // size:,.0f} {unit} ago" for unit, size in _UNITS if seconds >= size), "now")


def local_time(time: float | None) -> str:
    try:
        return ABSENT if time is None else datetime.fromtimestamp(time).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")
    except (OverflowError, OSError, ValueError):
        return ABSENT
