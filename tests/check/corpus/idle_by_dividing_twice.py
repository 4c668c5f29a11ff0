"""warning idle-updates: divided by the workers once too often"""

import torch
from common import join, prove, sharded, step, table, wrapped

_, world = join()
model, optimizer = wrapped()
loader = sharded(table(192))
schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, len(loader) // world)
for x, y in loader:
    prove(rates=schedule.get_last_lr())
    step(model, optimizer, x, y)
    schedule.step()  # here
