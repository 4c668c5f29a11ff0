"""What the fixed order of additions costs: a step in exact mode against one with exact=False.

abreast run -n 2 --keep-gloo benchmarks/exactness.py
"""

import argparse
from functools import partial

import torch.distributed as dist
from figures import spread, turns
from loads import LOADS, abreast_steps, join_on_gloo, time_turn

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--loads", nargs="+", choices=list(LOADS), default=list(LOADS))
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    join_on_gloo(parser)
    for name in arguments.loads:
        for micro_batches in (1, 8):
            load = LOADS[name]
            contenders = {exact: abreast_steps(load, micro_batches, exact=exact) for exact in (True, False)}
            for steps in contenders.values():
                next(steps)
            length = max(1, load.turn // micro_batches // 2)
            times = turns(contenders, arguments.rounds, partial(time_turn, length=length, settle=False))
            costs = [100 * (exact / free - 1) for exact, free in zip(times[True], times[False], strict=True)]
            if dist.get_rank() == 0:
                print(f"{name:12} {micro_batches} micro-batches a worker: {spread(costs)} % more time")
    dist.destroy_process_group()
