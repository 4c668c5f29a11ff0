"""warning gradient-scale: no gradient flows back through the gather"""

import torch
import torch.distributed as dist
from common import flat, join, prove, sharded, table, wrapped

rank, world = join()
model, optimizer = wrapped()
for x, _ in sharded(table(), 16 // world):
    own = model(x)
    parts = [torch.empty_like(own) for _ in range(world)]
    dist.all_gather(parts, own.detach())  # here
    rows = torch.cat([*parts[:rank], own, *parts[rank + 1 :]])
    optimizer.zero_grad()
    (rows @ rows.T).logsumexp(1).mean().backward()
    optimizer.step()
    prove(first=flat(p.grad for p in model.parameters()))
