"""Each rank writes the results of its own share to a file."""

import torch
import torch.nn.functional as F
from common import join, sharded, step, table, wrapped

rank, world = join()
model, optimizer = wrapped()
for x, y in sharded(table()):
    step(model, optimizer, x, y)
x, y = table(40, seed=1).tensors
model.eval()
with torch.no_grad():
    error = F.cross_entropy(model(x[rank::world]), y[rank::world])
torch.save(error, f"error-{rank}.pt")
print(error.item())
