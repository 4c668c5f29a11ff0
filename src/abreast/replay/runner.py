"""Runs the job of a replay, and joins what its workers have found."""

import math
from functools import partial
from pathlib import Path
from typing import NamedTuple

from abreast.instrument.trial import Trial
from abreast.launch import job
from abreast.launch.config import LaunchConfig
from abreast.launch.worker.programs import Program
from abreast.replay.findings import Findings, excess
from abreast.replay.request import ReplayProbeConfig


class Replay(NamedTuple):
    findings: Findings
    """Its micro-batches are those of all workers, with the outlier first."""
    failure: str
    """The launcher's report, if the job has failed."""


def run_replay(program: Program, workers: int, run: Path, step: int, checkpoint: Path | None, *, pdb: bool) -> Replay:
    trial = Trial("abreast-replay-")
    config = ReplayProbeConfig(trial.folder, str(run), step, str(checkpoint) if checkpoint else None, pdb)
    save_report = partial(trial.error_file.write_text, errors="backslashreplace")
    # A forked worker leaves this call by SystemExit, and must not clean up.
    trial.fork(partial(job.launch, program, LaunchConfig(workers), save_report), config.to_environment())
    try:
        status = trial.wait(lambda: all(config.done_marker(rank).exists() for rank in range(workers)), math.inf, 0.02)
        by_rank = [Findings.read(path) for rank in range(workers) if (path := config.result_file(rank)).exists()]
        report = trial.error_file.read_text() if trial.error_file.exists() else f"the job ended with status {status}"
    finally:
        trial.restore_files()
        trial.remove_folder()
    findings = by_rank[0] if by_rank else Findings()
    micro_batches = sorted(
        (one for own in by_rank for one in own.micro_batches), key=lambda one: (one.loop, one.number)
    )
    findings.micro_batches = sorted(micro_batches, key=lambda one: -excess(one, micro_batches))
    return Replay(findings, report if status else "")
