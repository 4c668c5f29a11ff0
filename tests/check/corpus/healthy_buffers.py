"""Running statistics, a count for the log, and a mean that is averaged after each step."""

import torch
from common import average, flat, join, prove, sharded, step, table, wrapped
from torch import nn


class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(6))
        self.register_buffer("active", torch.zeros(6))

    def forward(self, x):
        self.active += (x > 0).sum(0)
        self.mean.lerp_(x.detach().mean(0), 0.1)
        return x - self.mean + torch.zeros_like(self.active)


_, world = join()
model, optimizer = wrapped(nn.BatchNorm1d(6), centre := Centre())
for x, y in sharded(table(96), 16 // world):
    step(model, optimizer, x, y)
    average([centre.mean])
prove(weights=flat([*model.parameters(), centre.mean]))
