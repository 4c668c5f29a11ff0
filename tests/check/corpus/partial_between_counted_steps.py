"""warning partial-eval: never reduced"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import join, sharded, step, table, wrapped

join()
model, optimizer = wrapped()
train, test = sharded(table()), sharded(table(32, seed=1))
for _ in range(2):
    for x, y in train:
        dist.all_reduce(y.sum())  # This follows an evaluation too, but it is the training step's.
        step(model.train(), optimizer, x, y)
    error = 0
    with torch.no_grad():
        for x, y in test:  # here
            error += F.cross_entropy(model.eval()(x), y)
print(error.item())
