"""The memory of the MLP's parameters, gradients and optimizer state on 4 workers: abreast, sharded, against DDP.

    python benchmarks/sharding.py

It is the proportional set size (PSS) of all workers after 5 steps, less that with a tiny model. Each of the two gives
freed memory back to the system first, so this is what they hold between steps.
"""

import argparse
import ctypes
from functools import partial
from itertools import islice

import psutil
import torch.distributed as dist
from loads import LOADS, abreast_steps, ddp_steps, labelled
from torch import nn

import abreast

CONTENDERS = {"DDP": ddp_steps, "abreast": abreast_steps, "sharded": partial(abreast_steps, shard_optimizer=True)}
TINY = LOADS["mlp"]._replace(model=lambda: nn.Sequential(nn.Linear(784, 8), nn.ReLU(), nn.Linear(8, 10)))


def total_pss():
    ctypes.CDLL(None).malloc_trim(0)
    dist.barrier()
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, psutil.Process().memory_full_info().pss)
    return sum(everyones)


def megabytes(name):
    dist.init_process_group("gloo")
    held, sizes = [], []
    for load in (TINY, LOADS["mlp"]):
        held.append(CONTENDERS[name](load._replace(data=lambda _: labelled(784)(256))))
        list(islice(held[-1], 5))
        sizes.append(total_pss())
    held.clear()
    dist.destroy_process_group()
    return (sizes[1] - sizes[0]) / 1e6


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    sizes = {name: abreast.spawn(megabytes, 4, name) for name in CONTENDERS}
    for name, size in sizes.items():
        print(f"{name:8}{size:5.0f} MB  {size / sizes['DDP']:.0%} of DDP's")
