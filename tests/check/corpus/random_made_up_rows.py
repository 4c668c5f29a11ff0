"""warning same-randomness: from torch's generator"""

import torch
from common import flat, join, prove, sharded, step, wrapped
from torch.utils.data import Dataset


class MadeUp(Dataset):
    def __len__(self):
        return 96

    def __getitem__(self, index):
        return torch.randn(4), index % 2  # here


rank, _ = join()
model, optimizer = wrapped()
torch.manual_seed(0)
for x, y in sharded(MadeUp()):
    step(model, optimizer, x, y)
    prove(draws=flat([x]))
