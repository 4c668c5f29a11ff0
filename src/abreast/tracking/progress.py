"""Shows training as it goes: a live bar on a terminal, plain lines elsewhere."""

import sys
import time
from collections.abc import Mapping

from rich import progress as bars
from rich.table import Column

_REDRAW_SECONDS = 0.1
_LINE_SECONDS = 1.0


class Progress:
    def __init__(self) -> None:
        self._bar: bars.Progress | None = None
        self._position = ""
        self._latest: dict[str, float | str] = {}
        self._rate = ""
        self._total: int | None = None
        self._samples = self._steps = 0
        self._began = self._shown = 0.0
        self._at_milestone = True

    def begin(self, total: int | None) -> None:
        self.close()
        self._total, self._samples, self._steps, self._began, self._shown = total, 0, 0, time.monotonic(), 0.0
        if sys.stdout.isatty():
            self._bar = bars.Progress(
                bars.TextColumn("{task.description}", markup=False),
                bars.BarColumn(bar_width=14),
                bars.TimeRemainingColumn(compact=True),
                bars.TextColumn("{task.fields[values]}", markup=False, table_column=Column(overflow="ellipsis")),
                auto_refresh=False,  # Its thread would take the GIL from training.
                transient=True,
            )
            self._bar.add_task("", total=total, values="")
            self._bar.start()

    def advance(self, epoch: int, samples: int, *, ends_epoch: bool) -> None:
        """A batch is about to be trained on."""
        now = time.monotonic()
        self._rate = f"{self._samples / (now - self._began):,.0f} samples/s" if self._samples else ""
        self._samples += samples
        self._steps += 1
        self._position = f"epoch {epoch + 1}  step {self._steps}" + (f"/{self._total}" if self._total else "")
        self._at_milestone = ends_epoch or self._steps == self._total
        if self._bar is not None and now - self._shown >= _REDRAW_SECONDS:
            self._shown = now
            values = f"{self._rate}  {_describe(self._latest)}"
            task = self._bar.task_ids[0]
            self._bar.update(task, completed=self._steps - 1, description=self._position, values=values, refresh=True)

    def show(self, values: Mapping[str, float | str]) -> None:
        """Values at the end of an epoch, and the first of each name, always get a line of their own."""
        now = time.monotonic()
        news = self._at_milestone or not self._latest.keys() >= values.keys()
        self._latest.update(values)
        if self._position and (news or (self._bar is None and now - self._shown >= _LINE_SECONDS)):
            self._shown = now
            print("  ".join(filter(None, [self._position, _describe(values), self._rate])), flush=True)

    def close(self) -> None:
        self._position = ""
        if self._bar is not None:
            self._bar.stop()
            self._bar = None


def _describe(values: Mapping[str, float | str]) -> str:
    """Names and text are the user's: no control character in them may reach the terminal."""
    parts = [
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value!r}" for name, value in values.items()
    ]
    return "  ".join(part if part.isprintable() else ascii(part) for part in parts)
