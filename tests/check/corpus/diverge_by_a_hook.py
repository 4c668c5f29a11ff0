"""error replicas-diverge: The cause is not known"""

import torch
import torch.nn.functional as F
from common import flat, join, prove, sharded, table, wrapped


def keep_own(_state, bucket):
    (result := torch.futures.Future()).set_result(bucket.buffer())
    return result


join()
model, optimizer = wrapped()
model.register_comm_hook(None, keep_own)
for x, y in sharded(table()):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()  # here
    optimizer.step()
prove(weights=flat(model.parameters()))
