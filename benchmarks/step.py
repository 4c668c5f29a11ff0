"""The time of a training step: abreast against tuned DDP, and against no communication at all.

    abreast run -n 2 --keep-gloo benchmarks/step.py

All contenders live in the same processes and take turns, so noise and the launcher affect them
alike. Each has the same model, fused AdamW and one thread a worker, and reads shuffled rows of
tensors in memory. Tuned DDP gets its rows by indexing; DDP with its usual DataLoader is shown too.
"""

import argparse
import time
from itertools import count, cycle, islice

import torch
import torch.distributed as dist
import torch.nn.functional as F
from figures import spread, turns
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import abreast
from abreast.recipes.mnist.training import network

# The model, a sample's shape, samples a worker, and steps in a turn.
LOADS = {
    "linear": (lambda: nn.Linear(10, 10), (10,), 64, 200),
    "mnist": (network, (1, 28, 28), 32, 40),
    "mnist-channels-last": (lambda: network().to(memory_format=torch.channels_last), (1, 28, 28), 32, 40),
}


def indexed(run, data, micro):
    for rows in cycle(torch.randperm(len(data))[run.rank :: run.workers].split(micro)):
        yield [tensor.index_select(0, rows) for tensor in data.tensors]


def loaded(data, micro):
    loader = DataLoader(data, micro, sampler=DistributedSampler(data))
    for epoch in count():
        loader.sampler.set_epoch(epoch)
        yield from loader


def plain_steps(build, batches, *, ddp):
    model = build()
    if ddp:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for x, y in batches:
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def abreast_steps(run, build, data, micro):
    model = build()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    run.attach(model=model, optimizer=optimizer)
    for batch in run.batches(data, size=micro * run.workers, micro=micro, steps=10**9):
        for x, y in batch:
            batch.backward(F.cross_entropy(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
        yield


def time_turn(run, steps, length):
    """Milliseconds a step, on the slowest worker."""
    run.gather(None)
    began = time.perf_counter()
    for _ in islice(steps, length):
        pass
    return max(run.gather(time.perf_counter() - began)) / length * 1e3


def measure(name, rounds):
    build, shape, micro, length = LOADS[name]
    with abreast.start(device="cpu", exact=True) as run:
        samples = 100 * micro * run.workers
        data = TensorDataset(torch.randn(samples, *shape), torch.randint(10, (samples,)))
        contenders = {
            "tuned DDP": plain_steps(build, indexed(run, data, micro), ddp=True),
            "DDP, DataLoader": plain_steps(build, loaded(data, micro), ddp=True),
            "abreast": abreast_steps(run, build, data, micro),
            "no communication": plain_steps(build, indexed(run, data, micro), ddp=False),
        }
        times = turns(contenders, rounds, lambda steps: time_turn(run, steps, length))
        if run.rank == 0:
            print(f"\n{name}: {run.workers} workers, {micro} samples each; median (quartiles) of {rounds} rounds")
            for contender, own in times.items():
                ratios = [ddp / mine for ddp, mine in zip(times["tuned DDP"], own, strict=True)]
                print(f"  {contender:17} {spread(own)} ms   {spread(ratios)} x tuned DDP's speed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--loads", nargs="+", choices=list(LOADS), default=list(LOADS))
    parser.add_argument("--rounds", type=int, default=24)
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    if type(dist.group.WORLD) is not dist.ProcessGroup:
        parser.error("DDP is to be measured on Gloo itself. Give `abreast run` the flag --keep-gloo.")
    for load in arguments.loads:
        measure(load, arguments.rounds)
    dist.destroy_process_group()
