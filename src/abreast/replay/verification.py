"""Compares each replayed step with the run's record."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from abreast.replay.findings import Verdict
from abreast.rundir import differences
from abreast.rundir.digests import Digests, StepDigest
from abreast.rundir.log_contents import RunLogReader
from abreast.rundir.run_info import Attempt, RunInfo


class Verifier:
    def __init__(self, info: RunInfo, last_step: int, own_attempt: Mapping[str, Any]) -> None:
        """`own_attempt` describes this replay, as run.json would."""
        self.verdict = Verdict()
        self._info = info
        self._last_step = last_step
        self._own_attempt = Attempt(dict(own_attempt), live=True)
        self._digests = Digests(info.folder)

    def check(self, step: int, digest: StepDigest, smoothed_loss: float | None) -> None:
        verdict = self.verdict
        if verdict.first_different_step is not None:
            return
        if (recorded := self._digests.get(step)) is not None:
            difference = "" if recorded.matches(digest) else recorded.describe_difference(digest)
        elif (logged := self._smoothed_losses.get(step)) is not None:
            difference = "" if logged == smoothed_loss else f"the smoothed loss is {logged!r} against {smoothed_loss!r}"
        else:
            return
        verdict.by_digest = recorded is not None
        if not difference:
            verdict.last_same_step = step
            verdict.matches = True if step == self._last_step else None
            return
        verdict.matches, verdict.first_different_step, verdict.difference = False, step, difference
        verdict.causes = recorded.explain(digest) if recorded else []
        verdict.causes += differences.between_attempts(self._info.attempt_at(step), self._own_attempt)
        for attempt in self._info.attempts:
            if attempt.changed and attempt.from_step >= step - 1:
                verdict.causes.append(
                    f"settings: the run was changed after step {attempt.from_step:,}: {attempt.changed[0]}"
                )

    @cached_property
    def _smoothed_losses(self) -> dict[int, float]:
        return RunLogReader(self._info.folder).smoothed_losses(1, self._last_step)
