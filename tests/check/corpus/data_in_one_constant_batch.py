"""warning same-data: the same 48 rows"""

import torch.nn.functional as F
from common import join, numbers, prove, table, wrapped

join()
model, optimizer = wrapped()
x, y = table().tensors
for _ in range(5):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()  # here
    optimizer.step()
prove(rows=numbers(x))
