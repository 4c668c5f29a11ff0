"""warning missed-data: split twice"""

from common import join, numbers, prove, step, table, wrapped
from torch.utils.data import DataLoader, DistributedSampler, Subset

rank, world = join()
model, optimizer = wrapped()
shard = Subset(table(96), range(rank, 96, world))
for x, y in DataLoader(shard, 8, sampler=DistributedSampler(shard, shuffle=False)):  # here
    step(model, optimizer, x, y)
    prove(rows=numbers(x))
