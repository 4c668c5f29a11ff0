"""Each job that trained a run: how it ended, and what its end cost."""

from dataclasses import dataclass

from abreast.report import wording
from abreast.report.limits import Limits
from abreast.report.reading.story import Story


@dataclass(frozen=True)
class Row:
    key: int
    number: int
    state: str
    began: float | None
    seconds: float | None
    from_step: int
    to_step: int
    open_ended: bool
    """It may have gone a little beyond `to_step` and `seconds`."""
    steps_lost: int
    workers: int | None
    transport: str
    error: str


@dataclass(frozen=True)
class Attempts:
    rows: list[Row]
    notes: list[str]

    def marks(self, key: int) -> list[tuple[float, str]]:
        """A run's restarts, for its curves."""
        return [
            (row.from_step, f"attempt {row.number} began at step {row.from_step:,}")
            for row in self.rows
            if row.key == key and row.number > 1
        ]


def attempts(stories: list[Story], limits: Limits) -> Attempts:
    rows, notes = [], []
    for story in stories:
        indices = range(len(story.record.attempts))
        rows += [_row(story, index, limits) for index in indices[-limits.attempts :]]
        if earlier := len(indices[: -limits.attempts]):
            notes.append(f"Left out of {story.label} and its curves: {wording.plural(earlier, 'earlier attempt')}.")
    return Attempts(rows, notes)


def _row(story: Story, index: int, limits: Limits) -> Row:
    attempt, later = story.record.attempts[index], story.record.attempts[index + 1 : index + 2]
    seen_step, seen_time = story.timing.last_seen.get(index, (attempt.from_step, None))
    to_step, ended = attempt.to_step, attempt.ended or seen_time
    if to_step is None:
        to_step = max(seen_step, later[0].from_step if later else story.record.steps)
    return Row(
        key=story.key,
        number=index + 1,
        state="killed" if attempt.killed else attempt.state,
        began=attempt.began,
        seconds=max(ended - attempt.began, 0) if ended and attempt.began else None,
        from_step=attempt.from_step,
        to_step=to_step,
        open_ended=attempt.to_step is None,
        steps_lost=max(to_step - later[0].from_step, 0) if later else 0,
        workers=attempt.workers,
        transport=wording.line(attempt.transport, 20),
        error=wording.line(attempt.error, limits.value_characters),
    )
