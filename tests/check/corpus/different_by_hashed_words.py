"""error different-data: hashes of strings"""

import torch
from common import flat, join, prove, sharded, step, table, wrapped

join()
model, optimizer = wrapped()
words = [f"word {number}" for number in range(48)]
features = torch.tensor([[hash(word) % 97 / 97] * 4 for word in words])  # here
prove(content=flat([features]))
for x, y in sharded(torch.utils.data.TensorDataset(features, table().tensors[1])):
    step(model, optimizer, x, y)
