"""Padded results are gathered, and cut to the set's length."""

import torch
import torch.distributed as dist
from common import join, sharded, step, table, wrapped

_, world = join()
model, optimizer = wrapped()
for x, y in sharded(table()):
    step(model, optimizer, x, y)
held = table(21, seed=1)
with torch.no_grad():
    own = torch.cat([model(x) for x, _ in sharded(held)])
dist.all_gather(parts := [torch.empty_like(own) for _ in range(world)], own)
print(torch.stack(parts, 1).flatten(0, 1)[: len(held)].mean())
