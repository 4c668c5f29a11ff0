"""A small training script for the tests of digests, `replay` and `diff`. Flags plant its faults."""

import argparse
import os
import signal

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import abreast

CORRUPT = 37


def parse(words=None):
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    for name, default in {"steps": 20, "seed": 0, "lr": 0.05, "decay": 0.0, "micro": 4, "keep": 9}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--corrupt", type=float, help="one sample's features are multiplied by this")
    parser.add_argument("--flip", type=int, help="one bit of one weight is flipped in this step")
    parser.add_argument("--slow-down", type=int, help="the learning rate is halved in this step")
    parser.add_argument("--kill", type=int)
    parser.add_argument("--fail", type=int, help="an exception comes between this step's pass and its update")
    parser.add_argument("--shard", action="store_true")
    parser.add_argument("--resume", default="auto")
    parser.add_argument("--fork")
    return parser.parse_args(words)


def train(*words):
    main(parse(list(map(str, words))))


def main(options):
    settings = {"resume": options.resume, "fork": options.fork, "shard_optimizer": options.shard}
    with abreast.start(options.folder, seed=options.seed, save_every=5, keep=options.keep, **settings) as run:
        x = torch.randn(240, 6, generator=torch.Generator().manual_seed(0))
        y = x.sum(1, keepdim=True)
        x[CORRUPT] *= options.corrupt or 1
        model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(inplace=True), nn.Dropout(0.1), nn.Linear(16, 1)).to(run.device)
        optimizer = torch.optim.AdamW(model.parameters(), options.lr, weight_decay=options.decay)
        run.attach(model=model, optimizer=optimizer)
        for batch in run.batches(TensorDataset(x, y), size=24, micro=options.micro, steps=options.steps):
            for inputs, targets in batch:
                loss = F.mse_loss(model(inputs), targets)  # The first line of the loop.
                batch.backward(loss)
            if run.step == options.kill:
                os.kill(os.getpid(), signal.SIGKILL)
            if run.step == options.fail:
                raise ValueError("planted")
            if run.step == options.slow_down:
                optimizer.param_groups[0]["lr"] /= 2
            optimizer.step()
            optimizer.zero_grad()
            if run.step == options.flip:
                model[0].weight.data.view(torch.int32)[9, 3] ^= 1
            if run.step % 2 == 0:
                run.log(**batch.means)


if __name__ == "__main__":
    main(parse())
