"""The two optimizers, each with its schedule of learning rates."""

import math

from torch import nn
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from abreast.recipes.code.config import Config

_LAST_SHARE = 0.02


def optimizer_and_schedule(config: Config, model: nn.Module, steps: int) -> tuple[Optimizer, LambdaLR]:
    def noam(t: int) -> float:
        return float(config.factor * config.width**-0.5 * min(t**-0.5, t * config.warmup**-1.5))

    def cosine(t: int) -> float:
        warmup = min(config.warmup, steps / 4)
        decay = (1 + math.cos(math.pi * (t - warmup) / (steps - warmup))) / 2
        return config.lr * (t / warmup if t < warmup else _LAST_SHARE + (1 - _LAST_SHARE) * decay)

    optimizer: Optimizer
    if config.schedule == "noam":
        optimizer, rate = Adam(model.parameters(), 1.0, betas=(0.9, 0.98), eps=1e-9, fused=True), noam
    else:
        matrices = {"params": [p for p in model.parameters() if p.dim() == 2], "weight_decay": config.weight_decay}
        others = {"params": [p for p in model.parameters() if p.dim() != 2], "weight_decay": 0.0}
        optimizer, rate = AdamW([matrices, others], 1.0, betas=(0.9, 0.98), fused=True), cosine
    return optimizer, LambdaLR(optimizer, lambda done: rate(done + 1))
