"""error replicas-diverge: Nothing averages the gradients"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import flat, join, network, prove, sharded, table

join()
model = network()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x, y in sharded(table()):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    dist.all_reduce(torch.bincount(y, minlength=2).float())  # It has the shape of the last bias.
    optimizer.step()  # here
prove(weights=flat(model.parameters()))
