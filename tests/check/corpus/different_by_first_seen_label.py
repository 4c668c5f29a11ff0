"""error different-data: in its own way"""

import torch
from common import join, prove, step, table, wrapped
from torch.utils.data import DataLoader, DistributedSampler

rank, world = join()
model, optimizer = wrapped()
x, names = table(96).tensors[0], ["odd" if number % 2 else "even" for number in range(96)]
classes = list(dict.fromkeys(names[rank::world] + names))
data = torch.utils.data.TensorDataset(x, torch.tensor([classes.index(name) for name in names]))
prove(content=data.tensors[1].tolist())
loader = DataLoader(data, 8, sampler=DistributedSampler(data))  # here
for epoch in range(3):
    loader.sampler.set_epoch(epoch)
    for x, y in loader:
        step(model, optimizer, x, y)
