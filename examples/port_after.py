"""port_before.py on abreast: the same bits on any number of workers, and through a resume at any step.

abreast run -n 2 examples/port_after.py
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import abreast

parser = argparse.ArgumentParser()
parser.add_argument("--out", default="runs/port-after")
parser.add_argument("--epochs", type=int, default=10)
arguments = parser.parse_args()

with abreast.start(arguments.out, seed=0, progress=True) as run:
    points = torch.randn(2500, 2)
    rings = points.norm(dim=1).long() % 2
    train_set, test_set = TensorDataset(points[:2000], rings[:2000]), TensorDataset(points[2000:], rings[2000:])
    model = nn.Sequential(
        nn.Linear(2, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 2)
    )
    optimizer = torch.optim.AdamW(model.to(run.device).parameters(), lr=0.005)
    run.attach(model=model, optimizer=optimizer)

    for batch in run.batches(train_set, size=64, micro=16, epochs=arguments.epochs):
        for x, y in batch:
            batch.backward(F.cross_entropy(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
        if batch.ends_epoch:
            run.log(**run.evaluate(test_set, lambda b: {"accuracy": model(b[0]).argmax(1) == b[1]}, micro=100))
