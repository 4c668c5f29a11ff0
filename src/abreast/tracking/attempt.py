"""Records one attempt at a run, in its folder and in the user's trackers."""

import contextlib
import copy
import time
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from abreast.errors import AbreastError, cannot_write, notify
from abreast.rundir import differences, formats
from abreast.rundir.digests import StepDigest
from abreast.rundir.folder import RunFolder
from abreast.rundir.logs import LogLengths, Logs, layer_scalars
from abreast.rundir.run_info import Attempt
from abreast.tracking import provenance
from abreast.tracking.stopwatch import Lap
from abreast.tracking.tracker import Trackers

_RECENT_LINES = 10_000


class AttemptRecorder:
    """Until `begin`, it writes nothing: the run may yet be refused, or turn out to be finished."""

    def __init__(self, folder: RunFolder | None, document: dict[str, Any], trackers: Trackers) -> None:
        self.document = document
        """What run.json holds."""
        self.has_begun = False
        self.recent_lines: deque[dict[str, Any]] = deque(maxlen=_RECENT_LINES)
        """On a worker without the folder, the latest lines that it would have written to the history."""
        self._folder = folder
        self._trackers = trackers
        self._logs: Logs | None = None
        self._is_copy = False
        self._held: list[dict[str, Any]] = []
        """History from before `begin`."""

    def begin(self, step: int, lengths: LogLengths, placement: Mapping[str, Any], *, is_copy: bool = False) -> None:
        """`lengths` are those of rank 0's logs. Another host's copy of the folder need not have all of their lines."""
        self.has_begun = True
        self._is_copy = is_copy
        if self._folder is None and not self._trackers:
            return
        attempts = self.document["attempts"]
        if attempts and attempts[-1].get("state") == "running":
            attempts[-1]["state"] = "interrupted"
        progress = {"began": time.time(), "ended": None, "state": "running", "error": None}
        setup = {key: self.document[key] for key in ("settings", "config")} | provenance.gather()
        attempts.append(progress | {"from_step": step, "to_step": None, **placement, **setup})
        self.document["state"] = "running"
        if self._folder is not None:
            self._folder.write(formats.RUN, self.document)
            with self._writing():
                self._folder.remove_summary(self.document["id"])
                self._logs = Logs(self._folder.path, len(attempts) - 1, step, lengths)
                if not self._should_repeat_bits():
                    self._logs.digests.drop_after(step)
                gaps = self._logs.describe_gaps(lengths)
            if gaps and not is_copy:
                cause = f"the logs in {self._folder.path} are shorter than they were at step {step}"
                notify(f"{cause}, so they will have a gap (the weights are not affected): {'; '.join(gaps)}")
        self._trackers.call("start", copy.deepcopy(self.document))
        for line in self._held:
            self._write_history(line)

    def _should_repeat_bits(self) -> bool:
        """Whether steps that are done again have to match. Of other settings, the user has been told already."""
        *earlier, now = self.document["attempts"]
        has_same_settings = bool(earlier) and earlier[-1].get("settings") == now["settings"]
        is_fork_point = self.document.get("fork", {}).get("step") == now["from_step"]
        return has_same_settings and now["settings"]["exact"] and not ("changed" in now or is_fork_point)

    def log(self, step: int, samples: int, tokens: float, loss: float | None, values: dict[str, float | str]) -> None:
        line = {"step": step, "samples": samples, "tokens": tokens, "smoothed_loss": loss, "values": values}
        if self._folder is None and not self._trackers:
            self.recent_lines.append(line)
        elif self.has_begun:
            self._write_history(line)
        else:
            self._held.append(line)

    def _write_history(self, line: dict[str, Any]) -> None:
        if self._logs is not None:
            self._require_lock(look_again=False)
            try:
                self._logs.history.append(formats.plain(line))
                self._logs.events.write(line["step"], line["values"])
            except OSError as error:
                raise self._failure(error) from error
        self._trackers.call("log", line["step"], line["values"])

    def log_digest(self, step: int, digest: StepDigest) -> None:
        if self._logs is None:
            return
        self._require_lock(look_again=False)
        try:
            earlier = self._logs.digests.write(step, digest)
        except OSError as error:
            raise self._failure(error) from error
        if earlier is not None:
            attempts = self.document["attempts"]
            before, now = attempts[-2:][0], attempts[-1]
            now["different_step"] = step
            if self._is_copy:
                return
            causes = earlier.explain(digest) + differences.between_attempts(
                Attempt(before, live=False), Attempt(now, live=True)
            )
            notify(
                f"step {step} was done again, and gave other bits than before, so this run will not end as an "
                f"uninterrupted one would. {differences.describe(causes, 'then against now')}"
            )

    def log_layers(self, step: int, statistics: dict[str, dict[str, list[float]]]) -> None:
        if self._logs is not None:
            with self._writing():
                self._logs.layers.append(formats.plain({"step": step, **statistics}))
                self._logs.events.write(step, layer_scalars(statistics))

    def log_lap(self, step: int, total_steps: int | None, samples: int, lap: Lap) -> None:
        if self._logs is not None:
            line = {
                "attempt": len(self.document["attempts"]) - 1,
                "time": round(time.time(), 3),
                "step": step,
                "total_steps": total_steps,
                "samples": samples,
                "seconds": round(sum(lap.ranks[0]), 5),
                "ranks": lap.ranks,
                **({"slowdowns": [round(one, 2) for one in lap.slowdowns]} if lap.slowdowns else {}),
            }
            with self._writing():
                self._logs.timing.append(line)
                self._logs.events.flush()

    def lengths(self) -> LogLengths:
        with self._writing():
            return self._logs.lengths() if self._logs else {}

    def sync(self) -> None:
        """This comes before each checkpoint is written."""
        self._require_lock(look_again=True)
        if self._logs is not None:
            with self._writing():
                self._logs.sync()

    def write_summary(self, results: Mapping[str, Any]) -> None:
        if self._folder is not None:
            document = self.document
            with self._writing():
                self._folder.remove_summary(document["id"])
                if self._logs is not None:
                    self._logs.digests.drop_after(results["steps"])
            summary = {"id": document["id"], "name": document["name"], **results, **document["settings"]}
            self._folder.write(formats.SUMMARY, summary | {"config": document["config"]})

    def end(self, step: int, error: BaseException | None) -> None:
        if self._logs is not None:
            self._logs.close()
            self._logs = None
        if not self.has_begun or (self._folder is None and not self._trackers):
            return
        state = _state_after(error)
        message = None if state != "failed" else f"{type(error).__name__}: {error}".splitlines()[0][:500]
        self.document["state"] = state
        self.document["attempts"][-1] |= {"ended": time.time(), "state": state, "error": message, "to_step": step}
        try:
            if self._folder is not None:
                self._folder.write(formats.RUN, self.document)
        except AbreastError:
            if error is None:  # Else it would hide the first error.
                raise
        finally:
            self._trackers.call("close", state)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        self._require_lock(look_again=False)
        try:
            yield
        except OSError as error:
            raise self._failure(error) from error

    def _require_lock(self, *, look_again: bool) -> None:
        if self._folder is not None:
            self._folder.lock.require_held(look_again=look_again)

    def _failure(self, error: OSError) -> AbreastError:
        return cannot_write(f"The logs in {self._folder and self._folder.path}", error)


def _state_after(error: BaseException | None) -> str:
    if error is None:
        return "finished"
    by_signal = isinstance(error, SystemExit) and isinstance(error.code, int) and error.code > 128
    stopped = by_signal or isinstance(error, KeyboardInterrupt) or (isinstance(error, SystemExit) and not error.code)
    return "interrupted" if stopped else "failed"
