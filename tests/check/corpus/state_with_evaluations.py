"""warning local-state: overwrites them with rank 0's"""

import torch
from common import flat, join, prove, sharded, step, table, wrapped
from torch import nn


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("size", torch.ones(6))

    def forward(self, x):
        if self.training:
            self.size.lerp_(x.detach().abs().mean(0), 0.1)  # here
        return x / self.size.clone()


join()
model, optimizer = wrapped(scale := Scale())
for _ in range(3):
    with torch.no_grad():  # DDP makes the ranks' copies equal in this call.
        model.eval()(table(8, seed=1).tensors[0])
    for x, y in sharded(table()):
        step(model.train(), optimizer, x, y)
prove(content=flat([scale.size]))
