"""note gradient-scale: divided twice"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import flat, join, network, prove, sharded, table

_, world = join()
model = network()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x, y in sharded(table(96)):
    optimizer.zero_grad()
    for inputs, targets in zip(x.chunk(2), y.chunk(2), strict=True):
        (F.cross_entropy(model(inputs), targets) / 2).backward()
    prove(own=flat(p.grad for p in model.parameters()))
    for p in model.parameters():
        dist.all_reduce(p.grad)  # here
        p.grad /= world * world
    prove(applied=flat(p.grad for p in model.parameters()))
    optimizer.step()
