"""warning local-state: Nothing brings the ranks' copies together"""

import torch
import torch.nn.functional as F
from common import average, flat, join, network, prove, sharded, table
from torch import nn


class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.mean(0)  # here
        return x - self.mean


join()
centre, model = Centre(), network()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x, y in sharded(table(96)):
    optimizer.zero_grad()
    F.cross_entropy(model(centre(x)), y).backward()
    average(p.grad for p in model.parameters())
    optimizer.step()
prove(content=flat([centre.mean]))
