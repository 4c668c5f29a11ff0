"""Mixed collectives with random delays, on more workers than cores. It fails on a wrong value or a hang.

    abreast run -n 3 --hang-timeout 60 benchmarks/stress.py --collectives 1000000

Every rank can work out what every other sends, so each result is checked in full, without Gloo.
"""

import argparse
import random
import time
from collections import deque

import torch
import torch.distributed as dist

DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.int32, torch.int64, torch.uint8)
OPS = {dist.ReduceOp.SUM: torch.sum, dist.ReduceOp.MAX: torch.amax, dist.ReduceOp.MIN: torch.amin}
KINDS = ["all_reduce"] * 8 + ["broadcast", "all_gather", "reduce_scatter", "reduce", "barrier"] * 3 + ["all_to_all"]
LONGEST = 200_000


def begin(plan, pool, group, members, asynchronous):
    """Starts one collective. Returns its work, its output and what that must hold; or None on other ranks."""
    kind, dtype, op = plan.choice(KINDS), plan.choice(DTYPES), plan.choice(list(OPS))
    length = plan.randrange(plan.choices([9, 3_000, LONGEST], [800, 198, 2])[0])
    start, root, strided = plan.randrange(1000), plan.randrange(len(members)), plan.random() < 0.1
    if dist.get_rank() not in members:
        return None
    me, size, options = members.index(dist.get_rank()), len(members), {"group": group, "async_op": asynchronous}
    parts = size if kind in ("reduce_scatter", "all_to_all") else 1
    sent = pool[dtype][:size, start : start + length * parts]
    own = sent[me].clone()
    if strided and kind != "all_to_all":
        own = own.repeat_interleave(2)[::2]

    if kind == "all_reduce":
        return dist.all_reduce(own, op, **options), own, OPS[op](sent, 0)
    if kind == "reduce":
        return dist.reduce(own, members[root], op, **options), own, OPS[op](sent, 0) if me == root else sent[me]
    if kind == "broadcast":
        return dist.broadcast(own, members[root], **options), own, sent[root]
    if kind == "all_gather":
        output = torch.empty(size, length, dtype=dtype)
        return dist.all_gather(list(output), own, **options), output, sent
    mine = sent[:, me * length : (me + 1) * length]
    if kind == "reduce_scatter":
        output = torch.empty(length, dtype=dtype)
        return dist.reduce_scatter(output, list(own.view(size, length)), op, **options), output, OPS[op](mine, 0)
    if kind == "all_to_all":
        output = torch.empty_like(own)
        return dist.all_to_all_single(output, own, **options), output, mine.flatten()
    return dist.barrier(**options), own, sent[me]


def check(number, work, output, expected):
    if work is not None:
        work.wait()
    if not torch.equal(output, expected.to(output.dtype)):
        raise AssertionError(f"collective {number} gave a wrong value")


def stress(collectives, seed):
    rank, world = dist.get_rank(), dist.get_world_size()
    plan, own = random.Random(seed), random.Random(f"{seed} {rank}")
    values = torch.randint(256 // world, (world, LONGEST * world + 1000), generator=torch.manual_seed(seed))
    pool = {dtype: values.to(dtype) for dtype in DTYPES}
    teams = [list(range(world)), list(range(0, world, 2)), list(range(1, world))]
    groups = [dist.new_group(members) for members in teams]
    pending = deque()
    for number in range(collectives):
        if own.random() < 0.01:
            time.sleep(own.expovariate(2000) if own.random() < 0.999 else 0.12)
        team = plan.choices(range(3), [6, 1, 1])[0]
        # Ranks need not agree on which calls are asynchronous.
        if begun := begin(plan, pool, groups[team], teams[team], own.random() < 0.25):
            pending.append((number, *begun))
        while len(pending) > own.randrange(6):
            check(*pending.popleft())
    while pending:
        check(*pending.popleft())
    dist.barrier()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--collectives", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    dist.init_process_group("abreast")
    began = time.monotonic()
    stress(arguments.collectives, arguments.seed)
    if dist.get_rank() == 0:
        print(f"{arguments.collectives:,} collectives, no wrong value, in {time.monotonic() - began:.0f} s")
    dist.destroy_process_group()
