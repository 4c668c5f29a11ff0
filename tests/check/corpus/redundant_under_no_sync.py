"""note redundant-sync: decides that in the forward pass"""

import torch.nn.functional as F
from common import flat, join, prove, sharded, table, wrapped

join()
model, optimizer = wrapped()
for x, y in sharded(table()):
    optimizer.zero_grad()
    first = F.cross_entropy(model(x[:4]), y[:4])
    with model.no_sync():
        first.backward()  # here
    prove(gradients=flat(p.grad for p in model.parameters()))
    F.cross_entropy(model(x[4:]), y[4:]).backward()
    optimizer.step()
