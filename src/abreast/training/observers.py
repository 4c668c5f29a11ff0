"""How the logger, and a tool such as `abreast check`, are told what a run does."""

from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from abreast.data import BatchSource, LocalBatch
from abreast.engine import GradientPass, Outcome
from abreast.plan import Position, Size, SizeByStep
from abreast.rundir.digests import StepDigest
from abreast.training.attached import Attached
from abreast.training.options import Options


class StepObserver:
    """Override what you need. `step` is the number of steps that were complete before the batch."""

    def on_loop_start(self, source: BatchSource, start: Position) -> None: ...

    def on_step_start(self, step: int, local: LocalBatch) -> None: ...

    def on_pass_start(self, step: int, gradients: GradientPass) -> None: ...

    def on_pass_end(self, step: int, outcome: Outcome) -> None:
        """`.grad` now holds the global mean."""

    def on_step_end(self) -> None:
        """The script has asked for the next batch or left the loop, so its update is done."""

    def on_loop_end(self) -> None: ...

    def on_run_end(self, step: int) -> None:
        """It is not called after a failure."""


class Observers(StepObserver):
    """Tells several observers, in order. Methods that they have not overridden are left out, as a step can be short."""

    def __init__(self, *observers: StepObserver) -> None:
        for event, default in vars(StepObserver).items():
            if event.startswith("on_"):
                methods = [getattr(one, event) for one in observers if getattr(type(one), event) is not default]
                setattr(self, event, methods[0] if len(methods) == 1 else partial(_call_each, methods))


def _call_each(methods: list[Callable[..., None]], *arguments: object) -> None:
    for method in methods:
        method(*arguments)


class Instrument(StepObserver):
    """An observer that a tool puts into a worker before its script starts. It may also change what is asked for."""

    replays = False
    """Whether the next run repeats recorded steps. If so, `on_digest` gets each digest at the end of its step."""

    def on_replay_start(self, rank: int, attempt: dict[str, Any]) -> None:
        """`attempt` has the `settings`, `config` and `workers` that run.json would record."""

    def on_digest(self, step: int, digest: StepDigest, smoothed_loss: float | None) -> None:
        """`step` counts that step too, as the history does."""

    def configure(self, options: Options) -> Options:
        return options

    def resize(self, size: Size | SizeByStep, micro: Size) -> tuple[Size | SizeByStep, Size]:
        """Returns the `size` and `micro` that `run.batches` is to use."""
        return size, micro

    def on_run_start(self, attached: Attached, workers: int) -> None: ...

    def on_rank_read(self, reader: FrameType) -> None:
        """That frame has asked for the rank or the number of workers."""


instrument = Instrument()


def set_instrument(new: Instrument) -> None:
    """It observes every run that this process starts from now on."""
    global instrument
    instrument = new
