"""A rate of 0 at both ends, a subset on purpose, and drop_last."""

import torch
from common import join, step, table, wrapped
from torch.utils.data import DataLoader, SubsetRandomSampler

rank, world = join()
model, optimizer = wrapped()
loader = DataLoader(table(400), 8, sampler=SubsetRandomSampler(range(rank, 150, world)), drop_last=True)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: max(0, min(done, len(loader) - 1 - done)))
for x, y in loader:
    step(model, optimizer, x, y)
    schedule.step()
