"""A loss over gathered rows, whose gradient flows back."""

import torch
import torch.distributed.nn
from common import join, sharded, table, wrapped

rank, world = join()
model, optimizer = wrapped()
for x, _ in sharded(table(), 16 // world):
    own = model(x)
    rows = torch.cat(torch.distributed.nn.all_gather(own))
    optimizer.zero_grad()
    (rows @ rows.T).logsumexp(1).mean().backward()
    optimizer.step()
