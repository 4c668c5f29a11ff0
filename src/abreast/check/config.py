"""The options of a check, the part of them that its probes get, and the files through which those answer."""

import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path

from abreast.check import source
from abreast.instrument.trial import ProbeConfig
from abreast.launch.worker import sources
from abreast.launch.worker.programs import Script


@dataclass(frozen=True)
class CheckOptions:
    script: Script
    workers: int
    seconds: float  # The job is stopped after training this long.
    steps: int | None
    shorten: bool
    cpu: bool
    timeout: float
    hang_timeout: float
    quiet: bool
    seed: int = field(default_factory=lambda: secrets.randbits(32))

    @property
    def sets(self) -> list[tuple[str, int]]:
        """The script's lines that may give each interpreter another result."""
        return [
            line for file in sources.script_files(self.script) for line in source.unsorted_sets(os.path.abspath(file))
        ]


@dataclass(frozen=True)
class CheckProbeConfig(ProbeConfig):
    module = "abreast.check.probe"
    workers: int  # This is the number that was asked for, also if the script starts its own.
    seconds: float
    steps: int | None
    shorten: bool
    cpu: bool
    seed: int  # Rank 0 starts from it in every trial, so that even an unseeded script makes the same model.

    @property
    def training_marker(self) -> Path:
        """This file exists once some rank has begun to train."""
        return self.folder / "training"

    @property
    def spawn_marker(self) -> Path:
        """This file exists if the script starts its own workers, although several copies of it were started."""
        return self.folder / "spawns"

    def done_marker(self, pid: int | str) -> Path:
        """This file exists once that process has used up its steps or its time."""
        return self.folder / f"{pid}.done"
