"""error different-data: in its own way"""

import torch
from common import join, prove, step, table, wrapped
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Mirrored(Dataset):
    def __init__(self):
        self.x, self.y = table(192).tensors
        self.codes = torch.arange(2).roll(rank)  # As from each host's own listing of the classes' folders.

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] * (-1) ** int(torch.rand(()) < 0.5), self.codes[self.y[index]]


rank, _ = join()
torch.manual_seed(rank)
model, optimizer = wrapped()
prove(content=(data := Mirrored()).codes.tolist())
loader = DataLoader(data, 16, sampler=DistributedSampler(data))  # here
for epoch in range(3):
    loader.sampler.set_epoch(epoch)
    for x, y in loader:
        step(model, optimizer, x, y)
