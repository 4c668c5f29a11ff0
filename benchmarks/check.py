"""What `abreast check` adds to a step of a stock DDP script, and to its memory.

    python benchmarks/check.py [--rounds 3]

The same script runs under `abreast run` and under `abreast check`, in turns, and times its own steps.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from figures import spread, turns

STEPS = {"mnist": 200, "transformer": 16}
WARM_UP = 8


def train(name, steps, rows, path):
    import torch
    import torch.distributed as dist
    from loads import LOADS, adamw, loss_of

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    load = LOADS[name]
    data = load.data(rows)
    torch.manual_seed(dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(load.model())
    optimizer, times = adamw(model), []
    loader = torch.utils.data.DataLoader(data, load.micro, sampler=torch.utils.data.DistributedSampler(data))
    while len(times) <= steps:
        loader.sampler.set_epoch(len(times))
        for x, y in loader:
            loss_of(model, x, y).backward()
            optimizer.step()
            optimizer.zero_grad()
            times.append(time.perf_counter())
            if len(times) > steps:
                break
    if dist.get_rank() == 0:
        milliseconds = (times[-1] - times[WARM_UP]) / (steps - WARM_UP) * 1e3
        Path(path).write_text(json.dumps([milliseconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3]))
    dist.destroy_process_group()


def measure(command, name, steps, rows=6400):
    """Milliseconds a step, a worker's peak in MB, and the peak of the command's own process."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "result.json")
        script = [__file__, "--train", name, str(steps), str(rows), str(path)]
        job = subprocess.Popen(
            [sys.executable, "-m", "abreast", *command, "-n", "2", *script],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        own = 0
        while job.poll() is None:
            lines = Path(f"/proc/{job.pid}/status").read_text().splitlines()
            own = max([own, *(int(line.split()[1]) / 1e3 for line in lines if line.startswith("VmHWM"))])
            time.sleep(0.05)
        assert job.returncode == 0, job.args
        return *json.loads(path.read_text()), own


def main(rounds):
    commands = {"unchecked": ["run"], "checked": ["check", "--whole-epochs", "--seconds", "600"]}
    for name, steps in STEPS.items():
        times = turns(commands, rounds, partial(lambda n, s, command: measure(command, n, s)[0], name, steps))
        ratios = [a / b for a, b in zip(times["checked"], times["unchecked"], strict=True)]
        medians = ", ".join(f"{statistics.median(own):.1f} ms {how}" for how, own in times.items())
        print(f"{name}: {medians}; ratio {spread(ratios)}")
    for steps, rows in [(200, 6400), (2000, 6400), (200, 128_000)]:
        (_, plain, _), (_, worker, judge) = (measure(command, "mnist", steps, rows) for command in commands.values())
        data = rows * 28 * 28 * 4 / 1e6
        print(f"{steps} steps, {data:.0f} MB of data: a worker has {worker - plain:+.0f} MB; the judge {judge:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--train", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        train(arguments.train[0], *map(int, arguments.train[1:3]), arguments.train[3])
    else:
        main(arguments.rounds)
