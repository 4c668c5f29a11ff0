"""Finds the first step at which two runs part, and what differs there."""

from dataclasses import dataclass, field
from typing import Any

from abreast.rundir import differences, formats
from abreast.rundir.checkpoints import CheckpointStore
from abreast.rundir.digests import Digests, StepDigest
from abreast.rundir.fields import as_count, as_list, as_mapping
from abreast.rundir.log_contents import RunLogReader
from abreast.rundir.run_info import RunInfo

_DATA_FACTS = {"length": "the data set's length", "content": "the data set's fingerprint", "shuffle": "shuffle"}


@dataclass
class Comparison:
    last_same_step: int = 0
    """The last step that is known to agree, before any that differs."""
    first_different_step: int | None = None
    difference: str = ""
    """What that step gave, in words."""
    causes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def is_known(self) -> bool:
        return bool(self.last_same_step or self.first_different_step)

    def verdict(self) -> str:
        same, different = self.last_same_step, self.first_different_step
        if different is None:
            return f"The runs agree up to step {same:,}." if same else "The runs have no recorded step in common."
        if same >= different - 1:
            return f"The runs part at step {different:,}: {self.difference}."
        return f"The runs part between steps {same + 1:,} and {different:,}. There, {self.difference}."


def compare_runs(first: RunInfo, second: RunInfo, digests: tuple[Digests, Digests]) -> Comparison:
    """The digests decide. Where a run has none, the smoothed losses in the histories stand in."""
    same, different = digests[0].compare(digests[1])
    step = int(different[0]) if len(different) else None
    result = Comparison(int(same[same < step].max(initial=0) if step else same.max(initial=0)), step)
    last_unsure = step - 1 if step else min(first.steps, second.steps)
    if result.last_same_step < last_unsure:
        _compare_histories(first, second, last_unsure, result)
        _note_missing_digests(first, second, digests, result)
    if result.first_different_step is None:
        _compare_ends(first, second, result)
    if step := result.first_different_step:
        _explain(first, second, [one.get(step) for one in digests], result)
    return result


def _compare_histories(first: RunInfo, second: RunInfo, last_step: int, result: Comparison) -> None:
    """A smoothed loss depends on every earlier loss, so two that are equal vouch for the steps before."""
    readers = RunLogReader(first.folder), RunLogReader(second.folder)
    one, other = (reader.smoothed_losses(result.last_same_step + 1, last_step) for reader in readers)
    for step in sorted(one.keys() & other.keys()):
        if one[step] != other[step]:
            result.first_different_step = step
            result.difference = f"the smoothed loss is {one[step]!r} against {other[step]!r}"
            break
        result.last_same_step = step
    result.notes += [
        f"{run.folder}: {one}" for run, logs in zip((first, second), readers, strict=True) for one in logs.problems
    ]


def _note_missing_digests(first: RunInfo, second: RunInfo, digests: tuple[Digests, ...], result: Comparison) -> None:
    step = result.first_different_step
    step = step - 1 if step and all(one.get(step) for one in digests) else step or min(first.steps, second.steps)
    for run, own in zip((first, second), digests, strict=True):
        if not own.is_known.any():
            lack = "has no digests, as a run of an earlier version"
        elif own.get(step) is None:
            lack = f"has no digest of step {step:,}"
        else:
            continue
        result.notes.append(f"{run.folder} {lack}, so only the losses at logged steps could be compared.")


def _compare_ends(first: RunInfo, second: RunInfo, result: Comparison) -> None:
    """This hash covers every weight, and what the script did after its last step."""
    hashes = [run.summary.get("weights_sha256") for run in (first, second)]
    if first.steps != second.steps:
        result.notes.append(f"{first.folder} has {first.steps:,} steps, and {second.folder} has {second.steps:,}.")
    elif all(hashes) and hashes[0] == hashes[1]:
        result.last_same_step = first.steps
    elif all(hashes) and first.steps:
        result.first_different_step = first.steps
        result.difference = "their final weights differ, although nothing that they recorded on the way does"


def _explain(first: RunInfo, second: RunInfo, digests: list[StepDigest | None], result: Comparison) -> None:
    step = result.first_different_step or 0
    one, other = digests
    facts = [_Facts(run, step) for run in (first, second)]
    if one and other:
        result.difference = result.difference or one.describe_difference(other)
        result.causes = one.explain(other)
    if facts[0].data and facts[1].data and not (one and other and one.data == other.data):
        result.causes += differences.changes("data", facts[0].data, facts[1].data)
    if facts[0].sizes and facts[1].sizes:
        result.causes += differences.changes("settings", facts[0].sizes, facts[1].sizes)
    if facts[0].options and facts[1].options and not (one and other):
        result.causes += differences.changes("settings", facts[0].options, facts[1].options)
    result.causes += differences.between_attempts(first.attempt_at(step), second.attempt_at(step))


class _Facts:
    """What the latest checkpoint says of the loop that has a step, unless the script's settings have changed since."""

    def __init__(self, run: RunInfo, step: int) -> None:
        _, contents = next(CheckpointStore(run.folder / formats.CHECKPOINTS).unverified(run.id), (None, {}))
        if any(attempt.changed and attempt.from_step >= step for attempt in run.attempts):
            contents = {}
        loops = [as_mapping(loop) for loop in as_list(contents.get("loops"))]
        begun = [loop for loop in loops if (as_count(loop.get("first_step")) or 0) < step]
        facts = as_mapping(begun[-1].get("facts")) if begun else {}
        self.sizes: dict[str, Any] = {name: facts[name] for name in ("size", "micro") if name in facts}
        self.data = {name: facts[key] for key, name in _DATA_FACTS.items() if key in facts}
        self.options: dict[str, Any] = {}
        for description in as_mapping(contents.get("attached")).values():
            self.options |= as_mapping(as_mapping(description).get("options"))
