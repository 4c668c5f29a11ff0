"""Each rank draws rows of its own, and so needs no sampler."""

import torch
from common import flat, join, prove, step, wrapped
from torch.utils.data import DataLoader, Dataset


class MadeUp(Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, index):
        return torch.randn(4), index % 2


rank, _ = join()
model, optimizer = wrapped()
torch.manual_seed(rank)
for x, y in DataLoader(MadeUp(), 8):
    step(model, optimizer, x, y)
    prove(draws=flat([x]))
