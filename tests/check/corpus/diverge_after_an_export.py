"""error replicas-diverge: dropped its hooks"""

import torch
from common import flat, join, prove, sharded, step, table, wrapped

join()
model, optimizer = wrapped()
for number, (x, y) in enumerate(sharded(table(96))):
    step(model, optimizer, x, y)
    torch.distributed.all_reduce(torch.bincount(y, minlength=2).float())  # It has the shape of the last bias.
    if number == 1:
        exported = model.to(torch.bfloat16).state_dict()  # here
        model.to(torch.float32)
prove(weights=flat(model.parameters()))
