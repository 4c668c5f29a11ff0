"""Memory for gradients and for the order of samples, beside DDP and DistributedSampler.

    python benchmarks/memory.py

Gradients: the growth of proportional set size (PSS) from before training to its highest point just
after a backward pass, averaged over workers, in copies of the model's gradient. The layers are so
large that malloc returns each gradient at once, so nothing freed is counted.
"""

import math
import time
from contextlib import nullcontext

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

import abreast

WIDTH, STEPS, SAMPLES = 3000, 12, 100_000_000


def pss():
    return psutil.Process().memory_full_info().pss


class Meter:
    def __init__(self, model):
        model(torch.ones(1, WIDTH)).sum().backward()  # Loads the libraries that are not to be counted.
        model.zero_grad()
        self.peaks = [0.0] * STEPS
        self._gradient_bytes = sum(parameter.nbytes for parameter in model.parameters())
        self._before = pss()

    def look(self, step):
        self.peaks[step] = max(self.peaks[step], (pss() - self._before) / self._gradient_bytes)


def with_abreast(run, model, each):
    run.attach(model=model)
    meter, size = Meter(model), each * run.workers
    for batch in run.batches(torch.ones(size, WIDTH), size=size, micro=1, steps=STEPS):
        for x in batch:
            batch.backward(model(x).mean())
            meter.look(batch.step)
        model.zero_grad()
    return meter.peaks


def with_ddp(run, model, each):
    meter = Meter(model)
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
    for step in range(STEPS):
        for index in range(each):
            with wrapped.no_sync() if index < each - 1 else nullcontext():
                wrapped(torch.ones(1, WIDTH)).mean().backward()
            meter.look(step)
        model.zero_grad(set_to_none=False)
    return meter.peaks


def copies(train, each):
    """At each step. Every call gets fresh workers, so that nothing of an earlier one is freed meanwhile."""
    dist.init_process_group("gloo")
    with abreast.start(device="cpu") as run:
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2)))
        found = torch.tensor(run.gather(train(run, model, each))).mean(0).tolist()
    dist.destroy_process_group()
    return found


def gradients(workers, each):
    ddp, ours = (abreast.spawn(copies, workers, train, each) for train in (with_ddp, with_abreast))
    print(
        f"{workers} workers, {each} micro-batches each: {ours[2]:.2f} copies at step 3 and {ours[-1]:.2f} at step "
        f"{STEPS} (bound {2 + math.log2(each):.2f}); DDP {ddp[-1]:.2f}; ratio {ours[-1] / ddp[-1]:.2f}"
    )


def order():
    def first_batch(name, iterate):
        before, began = pss(), time.perf_counter()
        iterator = iterate()
        next(iterator)
        seconds, grown = time.perf_counter() - began, pss() - before
        print(f"{name}: first of {SAMPLES:,} samples after {seconds:.2f} s, {grown / SAMPLES:.2f} bytes a sample")

    with abreast.start(device="cpu") as run:
        first_batch("abreast", lambda: run.batches(range(SAMPLES), size=256, micro=32))
    first_batch("DistributedSampler", lambda: iter(DistributedSampler(range(SAMPLES), num_replicas=2, rank=0)))


if __name__ == "__main__":
    for workers, each in [(2, 1), (2, 2), (2, 8), (3, 3), (3, 8)]:
        gradients(workers, each)
    abreast.spawn(order, 1)
