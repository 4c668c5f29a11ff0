"""error replicas-diverge: a process group of one rank"""

import torch
import torch.distributed as dist
from common import flat, join, network, prove, sharded, step, table
from torch import nn

join()
model = nn.parallel.DistributedDataParallel(network(), process_group=dist.new_subgroups(1)[0])  # here
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for x, y in sharded(table()):
    step(model, optimizer, x, y)
prove(weights=flat(model.parameters()))
