"""The MLP's step over a slow link: overlap and compression, beside DDP and its own hooks.

    sudo python benchmarks/slow_link.py [--rate 1gbit]

It needs root and iproute2. Two workers run in a network namespace of their own, whose loopback is throttled. Both
directions share that rate.
"""

import argparse
import os
import subprocess
import sys
from functools import partial


def measure(parser, rounds):
    import torch.distributed as dist
    from figures import spread, turns
    from loads import LOADS, abreast_steps, ddp_steps, join_on_gloo, time_turn
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    def without_overlap(run):
        run._context.transport.overlaps = False

    join_on_gloo(parser)
    os.environ["LOCAL_WORLD_SIZE"] = "1"  # Each is a host.
    load = LOADS["mlp"]._replace(micro=256)
    ours = partial(abreast_steps, load, transport="gloo")
    power = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=10)
    contenders = {
        "DDP": ddp_steps(load),
        "DDP, float16 hook": ddp_steps(load, (None, default_hooks.fp16_compress_hook)),
        # With several buckets, this hook's callbacks take all of Gloo's threads and wait for ever.
        "DDP, PowerSGD hook": ddp_steps(load, (power, powerSGD_hook.powerSGD_hook), bucket_cap_mb=100),
        "abreast, no overlap": ours(prepare=without_overlap),
        "abreast": ours(),
        "abreast, bfloat16": ours(exact=False, compress="bfloat16"),
        "abreast, PowerSGD": ours(exact=False, compress="powersgd"),
    }
    for name, steps in contenders.items():
        time_turn(steps, 10 if "PowerSGD" in name else 1)
    times = turns(contenders, rounds, partial(time_turn, length=2, settle=False))
    for name, own in times.items() if dist.get_rank() == 0 else ():
        ratios = [theirs / ours for theirs, ours in zip(times["DDP"], own, strict=True)]
        print(f"{name:20}{spread(own):28} ms {spread(ratios)} x DDP's speed")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rate", default="1gbit")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        sys.exit(measure(parser, arguments.rounds))
    throttle = 'ip link set lo up && tc qdisc add dev lo root tbf rate "$0" burst 256kb latency 50ms && exec "$@"'
    job = [sys.executable, "-m", "abreast", "run", "-n", "2", "--keep-gloo", "--hang-timeout", "60", *sys.argv]
    sys.exit(subprocess.run(["unshare", "--net", "sh", "-c", throttle, arguments.rate, *job]).returncode)
