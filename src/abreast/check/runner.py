"""Runs a whole check: the script's trials under the probes, and then the rules, whose results make the report."""

import re
import shutil
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from abreast.check.config import CheckOptions, CheckProbeConfig
from abreast.check.findings import LEVELS, Checked, Finding, Unchecked
from abreast.check.observations import JobEnd, Observations
from abreast.check.records import CpuSubstitute, RunStarted, TemporaryFile
from abreast.check.rules import data, randomness, registry
from abreast.errors import notify
from abreast.instrument.trial import Trial
from abreast.launch import file_rollback, job
from abreast.launch.config import LaunchConfig, OutputConfig
from abreast.launch.worker.programs import TemplatedScript
from abreast.report.wording import plural

_STRAGGLER_SECONDS = 2.0
# A script that insists on several workers may wait for them, so its trial on one has a short limit.
_ALONE_SLOWDOWN = 2

_NEEDS_A_GPU = re.compile(r"cuda|nccl|nvidia|no gpu|accelerator", re.IGNORECASE)


class CheckTrial(Trial):
    def __init__(self, options: CheckOptions) -> None:
        super().__init__("abreast-check-")
        self.config = CheckProbeConfig(
            self.folder, options.workers, options.seconds, options.steps, options.shorten, options.cpu, options.seed
        )
        self.restored: list[Path] = []
        self.removed: list[Path] = []
        self._options = options
        self._first_done: float | None = None

    def run(self, copies: int) -> Observations:
        """Start that many copies of the script. A forked worker leaves this call by SystemExit."""
        self.fork(lambda: self._launch(copies), self.config.to_environment())
        ending = self._wait_for_end()
        ran_whole = False
        try:
            observed = Observations(self.folder, self._options, ending)
            runs = observed.from_all_processes(RunStarted)
            ran_whole = ending.status == 0 and not observed.was_shortened and not runs
        finally:
            files = self.restore_files(keep_new=ran_whole and self._options.workers > 1)
        self.restored, self.removed = files.restored, files.removed
        for temporary in observed.from_all_processes(TemporaryFile):
            Path(temporary.path).unlink(missing_ok=True)
        for folder in {Path(run.new_folder) for run in runs if run.new_folder}:
            shutil.rmtree(folder, ignore_errors=True)
            self.removed = [folder, *(path for path in self.removed if not path.is_relative_to(folder.resolve()))]
        return observed

    def _launch(self, copies: int) -> NoReturn:
        options, timeout = self._options, self._options.hang_timeout
        if copies == 1:  # The script's own workers need their share of the cores too.
            job.share_cores(options.workers)
        output = OutputConfig("[rank ${rank}] " if copies > 1 else "", frozenset() if options.quiet else None)
        config = LaunchConfig(copies, output, hang_timeout=timeout, replace_gloo=True, pass_local_rank=True)
        config = replace(config, imitated_gpus=options.workers if options.cpu else 0)
        if options.sets:  # Forked workers would share one seed for hashes. A single worker gets that of rank 1.
            config = replace(config, start_method="spawn", hash_seeds_from=1 if options.workers > 1 else 2)
        save_report = partial(self.error_file.write_text, errors="backslashreplace")
        job.launch(TemplatedScript(**vars(options.script)), config, save_report)

    def _wait_for_end(self) -> JobEnd:
        try:
            status = self.wait(self._is_done, self._options.timeout, interval=0.02)
        except TimeoutError:
            return JobEnd("timed out")
        except KeyboardInterrupt:
            return JobEnd("interrupted")
        if status is None:
            return JobEnd("stopped")
        report = self.error_file.read_text() if self.error_file.exists() else ""
        if report.startswith("stopped by SIG"):
            return JobEnd("interrupted")
        return JobEnd("failed" if status else "finished", status, report)

    def _is_done(self) -> bool:
        done = len(list(self.folder.glob(self.config.done_marker("*").name)))
        if done and self._first_done is None:
            self._first_done = time.monotonic()
        has_stragglers = self._first_done is not None and time.monotonic() - self._first_done > _STRAGGLER_SECONDS
        return done >= self.config.workers or has_stragglers or self.config.spawn_marker.exists()


class CheckReport:
    def __init__(self, observed: Observations, trial: CheckTrial) -> None:
        results = registry.apply_rules(observed)
        unchecked = list(dict.fromkeys(result for result in results if isinstance(result, Unchecked)))
        sharded = {result.kind for result in unchecked if "sharded" in result.reason}  # That reason replaces any other.
        self.workers = len(observed.ranks) or observed.options.workers
        self.steps = _count_steps(observed)
        self.ending = "stopped" if observed.ending.how == "timed out" else observed.ending.how
        self.is_shortened = observed.was_shortened
        self.obstacle = _obstacle(observed)  # Why the check is incomplete, if it is.
        self.findings = _one_for_each_cause([result for result in results if isinstance(result, Finding)])
        self.checked = [result for result in results if isinstance(result, Checked) and result.kind not in sharded]
        self.unchecked = [result for result in unchecked if result.kind not in sharded or "sharded" in result.reason]
        self.substitutes = list(dict.fromkeys(record.what for record in observed.from_all_processes(CpuSubstitute)))
        self.restored = trial.restored
        self.removed = trial.removed

    def status(self, *, strict: bool) -> int:
        failing = ("error", "warning") if strict else ("error",)
        if any(finding.level in failing for finding in self.findings):
            return 1
        return 2 if self.obstacle else 0


def run_check(options: CheckOptions) -> CheckReport:
    """The trials run outside the `try`, since a forked worker leaves by SystemExit and must not clean up."""
    trials, began = [CheckTrial(options)], time.monotonic()
    observed = trials[-1].run(copies=options.workers)
    if trials[-1].config.spawn_marker.exists():
        notify("the script starts its own workers, so it is run again, once")
        trials.append(CheckTrial(options))
        observed = trials[-1].run(copies=1)
    main_trial, runs = trials[-1], observed.from_all_processes(RunStarted)
    if runs and all(run.exact for run in runs) and observed.ending.how != "interrupted":
        notify("the script uses abreast's own API, so it is also run on 1 worker")
        trials.append(CheckTrial(replace(options, workers=1, quiet=True, steps=max(1, _count_steps(observed)))))
        observed.single_worker = trials[-1].run(copies=1)
    elif (
        not runs and len(trials) == 1 and len(observed.trainers) > 1 and observed.ending.how in ("finished", "stopped")
    ):
        notify("it is also run on 1 worker, for comparison")
        timeout = _ALONE_SLOWDOWN * (time.monotonic() - began) + _STRAGGLER_SECONDS
        trials.append(CheckTrial(replace(options, workers=1, quiet=True, seconds=options.seconds / 4, timeout=timeout)))
        # The script would otherwise resume from a checkpoint that its first run has left.
        file_rollback.remove_new(main_trial.folder, file_rollback.FileBackup(trials[-1].folder, lambda: True))
        observed.single_worker = trials[-1].run(copies=1)
    try:
        return CheckReport(observed, main_trial)
    finally:
        for trial in trials:
            trial.remove_folder()


def _count_steps(observed: Observations) -> int:
    logs = observed.ranks.values()
    counts = [sum(1 for _ in log.steps()) + sum(sums.what == "data" for sums in log.checksums()) for log in logs]
    return max(counts, default=0)


def _one_for_each_cause(findings: list[Finding]) -> list[Finding]:
    errors = {finding.kind for finding in findings if finding.level == "error"}
    distinct = dict.fromkeys(finding._replace(ranks=tuple(finding.ranks)) for finding in findings)
    kept = [finding for finding in distinct if errors.isdisjoint(finding.follows)]
    if any(finding.cause == data.SAME_SEED for finding in kept):
        kept = [finding for finding in kept if finding.kind != randomness.KIND]
    return sorted(kept, key=lambda finding: (LEVELS.index(finding.level), finding.site or ("", 0)))


def _obstacle(observed: Observations) -> str:
    ending, options = observed.ending, observed.options
    if ending.how == "failed":
        lines = [ending.report or f"the job ended with status {ending.status}"]
        needs_a_gpu = _NEEDS_A_GPU.search(ending.report.partition("\nMeanwhile")[0].strip().rpartition("\n")[2])
        if needs_a_gpu and options.cpu:
            lines.append("--cpu cannot stand in for that: this line needs a real GPU.")
        elif needs_a_gpu:
            lines.append("If this machine has no GPU, add --cpu.")
        if observed.was_shortened:
            lines.append("Epochs had been shortened. If the script cannot bear that, add --whole-epochs.")
        return "\n".join(lines)
    if ending.how == "timed out":
        return f"the script was stopped early, since --timeout ended it after {options.timeout:g} s"
    if ending.how == "interrupted":
        return "the script was stopped early, since it was interrupted"
    training = [rank for rank, log in observed.ranks.items() if log.history.passes or log.has_checksums]
    if len(training) < 2:
        remedy = "" if options.cpu else "; if it counts GPUs to start its workers, add --cpu"
        return (
            f"{plural(len(training), 'rank')} made a backward pass, and a check compares at least 2. If the script "
            f"takes its rank as an argument, write {{rank}} there{remedy}."
        )
    return ""
