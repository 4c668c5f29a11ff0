"""What is to be replayed, and from which checkpoint. The command passes this on to the probe in each worker."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from abreast.errors import UsageError
from abreast.instrument.trial import ProbeConfig
from abreast.rundir import formats
from abreast.rundir.checkpoints import Checkpoint, CheckpointStore
from abreast.rundir.digests import Digests
from abreast.rundir.run_info import RunInfo


@dataclass(frozen=True)
class ReplayProbeConfig(ProbeConfig):
    module: ClassVar[str] = "abreast.replay.probe"
    run: str
    step: int
    checkpoint: str | None
    pdb: bool

    def result_file(self, rank: int) -> Path:
        return self.folder / f"rank-{rank}.json"

    def done_marker(self, rank: int) -> Path:
        return self.folder / f"rank-{rank}.done"


def require_step(info: RunInfo, digests: Digests, step: int) -> None:
    """A run that has not finished may have failed in the step after its last, so that one can be replayed too."""
    last = max(info.steps, len(digests.is_known))
    if info.state == "finished":
        if step > info.steps:
            raise UsageError(
                f"There is no step {step:,}: {info.folder} has steps 1 to {info.steps:,}. Pass one of those."
            )
    elif step > last + 1:
        raise UsageError(
            f"There is no step {step:,}: {info.folder} has completed {last:,} steps. Pass one of those, or the next."
        )
    if step <= info.fork_step:
        raise UsageError(
            f"Step {step:,} was trained by the run that {info.folder} was forked from. Replay it there: the fork "
            f"began at {info.fork_path}."
        )


def find_checkpoint(info: RunInfo, step: int) -> Checkpoint | None:
    """The latest intact one from before that step."""
    try:
        return CheckpointStore(info.folder / formats.CHECKPOINTS).newest(info.id, before=step)
    except OSError as error:
        raise UsageError(f"The checkpoints in {info.folder} cannot be read: {error.strerror}. Mend that.") from None
