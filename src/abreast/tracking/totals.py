"""What a run counts as it goes. It is the same on any number of workers, and is part of each checkpoint."""

import math
from dataclasses import dataclass, field

_DECAY = 0.98


@dataclass
class Totals:
    samples: int = 0
    tokens: float = 0
    loss_sum: float = 0.0
    loss_weight: float = 0.0
    metrics: dict[str, float | str] = field(default_factory=dict)

    def note_step(self, samples: int, tokens: float, loss: float) -> None:
        self.samples += samples
        self.tokens += int(tokens) if tokens == int(tokens) else tokens
        if math.isfinite(loss):
            self.loss_sum = self.loss_sum * _DECAY + loss
            self.loss_weight = self.loss_weight * _DECAY + 1

    @property
    def smoothed_loss(self) -> float | None:
        return self.loss_sum / self.loss_weight if self.loss_weight else None
