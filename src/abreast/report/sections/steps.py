"""Steps that deserve a look: where runs part, and spikes of the loss. Each has the command that looks closer."""

import shlex
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from abreast.report import wording
from abreast.report.run_data import RunData
from abreast.rundir.comparison import Comparison, compare_runs
from abreast.rundir.digests import Digests

_COMMAND_CHARACTERS = 1000
_MOST_SPIKES = 5
_STEPS_BEFORE = 8
_NOISE_STEPS = 64
_NOISES = 8
_LEAST_RISE = 0.25


class Parting(NamedTuple):
    """How a run compares with the first."""

    key: int
    comparison: Comparison
    command: str


class Spike(NamedTuple):
    key: int
    step: int
    loss: float
    before: float
    """The highest loss of the steps just before."""
    command: str


class NotableSteps:
    def __init__(self, runs: list[RunData]) -> None:
        """It holds the digests of only two runs at a time, and adds any damage to the runs' problems."""
        self.partings: list[Parting] = []
        self.spikes: list[Spike] = []
        first, of_first = runs[0], Digests(runs[0].info.folder)
        for run in runs:
            digests = of_first if run is first else Digests(run.info.folder)
            run.problems += digests.problems
            self.spikes += _spikes_of(run, digests)
            if run is not first:
                comparison = compare_runs(first.info, run.info, (of_first, digests))
                self.partings.append(Parting(run.key, comparison, _command("diff", first.info.folder, run.info.folder)))

    def marks(self, key: int) -> list[tuple[float, str]]:
        """Return the marks that show them on a run's curves."""
        steps = [one.comparison.first_different_step for one in self.partings if one.key == key]
        parts = [(step, f"parts from the first run at step {step:,}") for step in steps if step]
        return [*parts, *((one.step, f"a spike: {one.command}") for one in self.spikes if one.key == key)]


def find_spikes(losses: NDArray[np.float64]) -> list[tuple[int, float]]:
    """Return the indices of the steepest rises, each with the level that it rose from.

    A spike is a loss that is not finite after one that is, or one that exceeds all of the last few by far more than
    losses usually change from one step to the next.
    """
    finite = np.where(np.isfinite(losses), losses, -np.inf)
    padded = np.concatenate([np.full(_STEPS_BEFORE, -np.inf), finite])
    before = np.max([padded[shift : shift + len(losses)] for shift in range(_STEPS_BEFORE)], axis=0)
    with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
        changes = np.nan_to_num(np.abs(np.diff(losses, prepend=losses[:1])), nan=0, posinf=0)
        blocks = np.array_split(changes, max(1, len(losses) // _NOISE_STEPS))
        noise = np.repeat([np.median(block) for block in blocks], list(map(len, blocks)))
        rise = (finite - before) / np.maximum(_NOISES * noise, _LEAST_RISE * np.abs(before))
    rise[~np.isfinite(losses) & np.isfinite(padded[_STEPS_BEFORE - 1 : -1])] = np.inf
    rise[~np.isfinite(before) | np.isnan(rise)] = 0
    steepest = np.argsort(-rise, kind="stable")[:_MOST_SPIKES]
    return [(int(index), float(before[index])) for index in np.sort(steepest) if rise[index] > 1]


def _spikes_of(run: RunData, digests: Digests) -> list[Spike]:
    steps = np.flatnonzero(digests.is_known)
    losses, steps = digests.losses[steps], steps + 1
    if not len(steps) and (logged := run.history.metrics.get("loss")):  # Only points that were not merged have a step.
        single = logged.curve.count == 1
        losses, steps = logged.curve.mean[single], logged.curve.x[single].astype(np.intp)
    found = []
    for index, before in find_spikes(losses) if len(losses) else []:
        step = int(steps[index])
        attempt = run.info.attempt_at(step)
        script = [] if attempt.is_recipe else attempt.command or ["SCRIPT"]
        command = _command("replay", run.info.folder, "--step", step, *script)
        found.append(Spike(run.key, step, float(losses[index]), before, command))
    return found


def _command(*words: object) -> str:
    return wording.line(shlex.join(["abreast", *map(str, words)]), _COMMAND_CHARACTERS)
