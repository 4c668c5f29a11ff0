"""The time of a training step: abreast against DDP, Accelerate and Fabric, and against no communication at all.

    abreast run -n 2 --keep-gloo benchmarks/peers.py

All contenders live in the same processes and take turns, so noise, the launcher and the allocator's settings affect
them alike. Each has the same model, fused AdamW and one thread a worker, and reads shuffled rows of tensors in memory.
"""

import argparse
import statistics
from functools import cache, partial

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs
from figures import spread, turns
from lightning_fabric import Fabric
from lightning_fabric.strategies import DDPStrategy
from loads import DDP_SETTINGS, LOADS, abreast_steps, adamw, ddp_steps, join_on_gloo, plain_steps, time_turn
from torch.distributed.optim import ZeroRedundancyOptimizer


def accelerate_steps(load):
    accelerator = Accelerator(cpu=True, kwargs_handlers=[DistributedDataParallelKwargs(**DDP_SETTINGS)])
    model, optimizer = accelerator.prepare(model := load.model(), adamw(model))
    assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
    return plain_steps(load, model, optimizer, accelerator.backward)


@cache
def launched_fabric():
    fabric = Fabric(accelerator="cpu", devices=dist.get_world_size(), strategy=DDPStrategy(**DDP_SETTINGS))
    fabric.launch()
    return fabric


def fabric_steps(load):
    model, optimizer = launched_fabric().setup(model := load.model(), adamw(model))
    return plain_steps(load, model, optimizer, launched_fabric().backward)


def zero(model):
    options = {key: adamw(model).defaults[key] for key in ("lr", "fused")}
    return ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, **options)


def measure(name, rounds):
    load = LOADS[name]
    peers = {
        "DDP": ddp_steps(load),
        "DDP, ZeRO": ddp_steps(load, optimizer=zero),
        "Accelerate": accelerate_steps(load),
        "Fabric": fabric_steps(load),
    }
    contenders = peers | {
        "abreast": abreast_steps(load),
        "abreast, sharded": abreast_steps(load, shard_optimizer=True),
        "no communication": plain_steps(load, model := load.model(), adamw(model)),
    }
    times = turns(contenders, rounds, partial(time_turn, length=load.turn))
    fastest = min(peers, key=lambda peer: statistics.median(times[peer]))
    if dist.get_rank() == 0:
        print(f"\n{name}: {dist.get_world_size()} workers; median (quartiles) of {rounds} rounds")
        print(f"{'ms':>28}{f'speed over {fastest}':>32}{'share of no communication':>28}")
        for contender, own in times.items():
            over = ([a / b for a, b in zip(times[other], own, strict=True)] for other in (fastest, "no communication"))
            print(f"  {contender:18}{spread(own):26}" + "".join(f"{spread(ratios):24}" for ratios in over))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--loads", nargs="+", choices=list(LOADS), default=list(LOADS))
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    join_on_gloo(parser)
    for load in arguments.loads:
        measure(load, arguments.rounds)
    dist.destroy_process_group()
