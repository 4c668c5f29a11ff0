"""Where each rank's time went, and which rank the others wait for."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from abreast.report import wording
from abreast.report.limits import MOST_WORKER_COUNTS, Limits
from abreast.report.reading.story import Story
from abreast.report.reading.timing import PARTS
from abreast.report.thinning import evenly

# A smaller lead over the other ranks is noise, and to blame a rank for it would mislead.
_NOTABLE_LEAD = 0.05
_OWN_WORK = [PARTS.index("data"), PARTS.index("compute")]


@dataclass(frozen=True)
class Rank:
    number: int
    host: str
    seconds: list[float]
    is_slowest: bool


@dataclass(frozen=True)
class Crew:
    """The attempts of one run that had the same number of workers."""

    key: int
    workers: int
    ranks: list[Rank]
    longest: float
    shares: list[float]
    verdict: str


@dataclass(frozen=True)
class Ranks:
    crews: list[Crew]
    notes: list[str]
    parts: tuple[str, ...] = PARTS


def ranks(stories: list[Story], limits: Limits) -> Ranks:
    crews, notes = [], []
    for story in stories:
        timed = [seconds for seconds in story.timing.seconds_by_workers.values() if seconds.any()]
        crews += [_crew(story, seconds, limits) for seconds in timed[-MOST_WORKER_COUNTS:]]
        if earlier := timed[:-MOST_WORKER_COUNTS]:
            counts = wording.some([str(len(seconds)) for seconds in earlier])
            notes.append(f"Left out of {story.label}: earlier attempts with {counts} workers.")
    if any(crew.workers > limits.ranks for crew in crews):
        notes.append(f"Of more than {limits.ranks} ranks, the slowest and an even spread of the rest are shown.")
    return Ranks(crews, notes)


def _crew(story: Story, seconds: NDArray[np.float64], limits: Limits) -> Crew:
    workers, work = len(seconds), seconds[:, _OWN_WORK].sum(axis=1)
    order = np.argsort(-work, kind="stable").tolist()
    slowest, half = order[0], limits.ranks // 2
    shown = sorted(order[:half] + evenly(order[half:], limits.ranks - half))
    hosts = next((each.hosts for each in reversed(story.record.attempts) if len(each.hosts) == workers), [])
    verdict, notable = "", False
    if workers > 1:
        usual = float(np.median(work[order[1:]]))
        notable = work[slowest] > usual * (1 + _NOTABLE_LEAD)
        verdict = (
            f"Rank {slowest} is slowest: {wording.duration(work[slowest])} in data and compute, against "
            f"{wording.duration(usual)} for a typical other rank."
            if notable
            else f"Even: the slowest, rank {slowest}, is within {_NOTABLE_LEAD:.0%} of the others."
        )
    several_hosts = len(set(hosts)) > 1
    rows = [
        Rank(rank, hosts[rank] if several_hosts else "", seconds[rank].tolist(), notable and rank == slowest)
        for rank in shown
    ]
    shares = (seconds.sum(axis=0) / seconds.sum()).tolist()
    return Crew(story.key, workers, rows, float(seconds.sum(axis=1).max()), shares, verdict)
