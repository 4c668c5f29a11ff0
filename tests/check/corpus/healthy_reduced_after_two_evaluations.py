"""Two evaluations are reduced together, and a buffer is averaged once in an epoch, before them."""

import torch
import torch.nn.functional as F
from common import average, flat, join, prove, sharded, step, table, wrapped
from torch import nn


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(6))

    def forward(self, x):
        if self.training:
            self.mean.lerp_(x.detach().mean(0), 0.1)
        return x - self.mean


_, world = join()
model, optimizer = wrapped(shift := Shift())
train, validation, test = sharded(table(), 16 // world), sharded(table(32, seed=1)), sharded(table(32, seed=2))
for _ in range(3):
    for x, y in train:
        step(model.train(), optimizer, x, y)
    average([shift.mean])
    with torch.no_grad():
        errors = [sum(F.cross_entropy(model.eval()(x), y) for x, y in validation)]
        errors += [sum(F.cross_entropy(model(x), y) for x, y in test)]
    average(errors)
prove(weights=flat([*model.parameters(), *errors]))
