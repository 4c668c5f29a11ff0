"""The time of a training step on GPUs: abreast beside DDP, and beside no communication at all.

    abreast run -n 2 --keep-gloo benchmarks/gpu.py

DDP has NCCL if every worker has a GPU of its own, and else Gloo. `--device cpu` only tries the script itself.
"""

import argparse
import os
from functools import partial

import torch
import torch.distributed as dist
from figures import spread, turns
from loads import LOADS, abreast_steps, adamw, ddp_steps, plain_steps, time_turn
from torch.utils.data import TensorDataset

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
parser.add_argument("--rounds", type=int, default=7)
arguments = parser.parse_args()
gpus = torch.cuda.device_count() if arguments.device == "cuda" else 0
if arguments.device == "cuda" and not gpus:
    parser.error("There is no CUDA GPU.")
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")
if gpus:
    torch.cuda.set_device(device)
dist.init_process_group("cpu:gloo,cuda:nccl" if gpus >= int(os.environ["WORLD_SIZE"]) else "gloo")


def on_device(load):
    return load._replace(
        model=lambda: load.model().to(device),
        data=lambda count: TensorDataset(*(tensor.to(device) for tensor in load.data(count).tensors)),
    )


def finished(steps):
    """The plain loops would else be timed while their work is only queued."""
    for _ in steps:
        torch.get_device_module(device).synchronize()
        yield


for name in ("mnist", "mlp", "transformer"):
    load = on_device(LOADS[name])
    contenders = {
        "DDP": ddp_steps(load),
        "abreast, exact=False": abreast_steps(load, device=device, exact=False),
        "no communication": plain_steps(load, model := load.model(), adamw(model)),
    }
    measure = partial(turns, rounds=arguments.rounds, measure=partial(time_turn, length=20 if gpus else 1))
    times = measure({contender: finished(steps) for contender, steps in contenders.items()})
    # Afterwards, since its deterministic kernels would hold for the whole process.
    times |= measure({"abreast": finished(exact := abreast_steps(load, device=device))})
    exact.close()
    for contender, own in times.items() if dist.get_rank() == 0 else ():
        ratios = [theirs / ours for theirs, ours in zip(times["DDP"], own, strict=True)]
        print(f"{name:12}{contender:22}{spread(own):28} ms {spread(ratios)} x DDP's speed")
dist.destroy_process_group()
