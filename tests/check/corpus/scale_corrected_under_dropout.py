"""warning gradient-scale: weighs 2 times as much"""

import torch
import torch.nn.functional as F
from common import flat, join, prove, sharded, table, wrapped
from torch import nn

rank, world = join()
model, optimizer = wrapped(nn.Dropout(0.01))
torch.manual_seed(rank)
for x, y in sharded(table(), 16 // world):
    optimizer.zero_grad()
    (F.cross_entropy(model(x), y) * world).backward()  # here
    prove(first=flat(p.grad for p in model.parameters()))
    optimizer.step()
