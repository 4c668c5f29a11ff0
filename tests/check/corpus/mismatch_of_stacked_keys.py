"""error collective-mismatch: 'largest' of rank 0 with 'mean' of rank 1"""

import torch
import torch.distributed as dist
from common import join, prove, sharded, step, table, wrapped

rank, _ = join()
model, optimizer = wrapped()
for x, y in sharded(table()):
    step(model, optimizer, x, y)
    stats = dict([("mean", x.mean().item()), ("largest", x.max().item())][:: 1 if rank else -1])
    dist.all_reduce(total := torch.tensor([*stats.values()]))  # here
    prove(content=[*stats])
