"""What a replay has found. Each worker writes its own, and the command joins them."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Self


@dataclass
class MicroBatchFindings:
    number: int
    loop: int
    """Which pass over the batch it belongs to, counted from 0."""
    indices: list[int] | None
    loss: float = math.nan
    gradient_norm: float = 0.0
    has_weight: bool = True
    suspects: list[int] = field(default_factory=list)
    """The rows that are not finite, or else the one whose gradient seems far larger than the others'."""
    not_finite: str = ""
    """Where a value that is not finite first appeared, in words."""
    layer: str | None = None
    """The module that `not_finite` names."""

    @property
    def is_finite(self) -> bool:
        return not self.has_weight or (math.isfinite(self.loss) and math.isfinite(self.gradient_norm))


@dataclass
class Verdict:
    matches: bool | None = None
    """It is None if the record has nothing of the step to compare with."""
    by_digest: bool = False
    """Otherwise only the losses were compared."""
    last_same_step: int | None = None
    first_different_step: int | None = None
    difference: str = ""
    causes: list[str] = field(default_factory=list)


@dataclass
class Findings:
    last_step: int | None = None
    """The last one that was completed. It is None if the script has not started the run."""
    verdict: Verdict = field(default_factory=Verdict)
    micro_batches: list[MicroBatchFindings] = field(default_factory=list)
    has_quit: bool = False
    """Whether the user has left the debugger with `quit`."""

    def write(self, path: Path) -> None:
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(asdict(self)))
        draft.replace(path)

    @classmethod
    def read(cls, path: Path) -> Self:
        fields = json.loads(path.read_text())
        micro_batches = [MicroBatchFindings(**one) for one in fields["micro_batches"]]
        return cls(**fields | {"verdict": Verdict(**fields["verdict"]), "micro_batches": micro_batches})


def excess(micro: MicroBatchFindings, others: list[MicroBatchFindings]) -> float:
    """How many times its loss or its gradient norm exceeds that of a typical other micro-batch of its pass."""
    if not micro.is_finite:
        return math.inf
    peers = [one for one in others if one is not micro and one.loop == micro.loop and one.is_finite and one.has_weight]
    if not peers or not micro.has_weight:
        return float(micro.has_weight)
    losses, norms = [abs(one.loss) for one in peers], [one.gradient_norm for one in peers]
    return max(abs(micro.loss) / (median(losses) or math.ulp(1)), micro.gradient_norm / (median(norms) or math.ulp(1)))
