"""error replicas-diverge: dropped its hooks"""

import torch
from common import flat, join, prove, sharded, step, table, wrapped

join()
model, optimizer = wrapped()
for number, (x, y) in enumerate(sharded(table(96))):
    step(model, optimizer, x, y)
    if number == 1:
        exported = model.to(torch.bfloat16).state_dict()  # here
        model.to(torch.float32)
prove(weights=flat(model.parameters()))
