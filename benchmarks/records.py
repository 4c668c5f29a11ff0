"""What a run's records cost: tracking in each step, the stall and memory of a checkpoint, and recovery from a kill.

python benchmarks/records.py [PART ...]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import islice, pairwise
from pathlib import Path

import psutil
import torch
import torch.nn.functional as F
from figures import spread, turns
from torch import nn
from torch.utils.data import TensorDataset

import abreast
from abreast.recipes.mnist.training import network


def mnist_steps(folder):
    """With a folder, it logs every step."""
    with abreast.start(folder, device="cpu") as run:
        model = network().to(memory_format=torch.channels_last)
        run.attach(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters(), lr=0.01)))
        data = TensorDataset(torch.randn(6400, 1, 28, 28), torch.randint(10, (6400,)))
        for batch in run.batches(data, size=64, micro=32, steps=10**9):
            for x, y in batch:
                batch.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
            if folder:
                run.log(**batch.means)
            yield


def tracking(root):
    def seconds(steps):
        began = time.perf_counter()
        for _ in islice(steps, 5):
            pass
        return (time.perf_counter() - began) / 5

    def compare():
        return turns({"plain": mnist_steps(None), "tracked": mnist_steps(root / "tracked")}, 600, seconds)

    times = abreast.spawn(compare, 2)
    extra = [100 * (tracked / plain - 1) for plain, tracked in zip(times["plain"], times["tracked"], strict=True)]
    step = statistics.median(times["plain"]) * 1e3
    print(f"Tracking with a log in every step adds {spread(extra).strip()} % to an MNIST step of {step:.1f} ms")


def checkpoint(root):
    """The stall is the time between the end of one batch and the start of the next."""

    def measure():
        with abreast.start(root / "large", device="cpu", save_every=1, keep=1) as run:
            model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(24)))
            run.attach(model=model)
            stalls, saves, ended, before = [], [], None, psutil.Process().memory_info().rss
            for batch in run.batches(range(99), size=1, micro=1, steps=13):
                if ended:
                    stalls.append((time.perf_counter() - ended) * 1e3)
                while batch.step and not (root / f"large/checkpoints/step-{batch.step:08d}").exists():
                    time.sleep(0.01)
                time.sleep(0.3)
                began = time.perf_counter()
                torch.save(model.state_dict(), root / f"{batch.step}.pt")
                saves.append((time.perf_counter() - began) * 1e3)
                (root / f"{batch.step}.pt").unlink()
                ended = time.perf_counter()
            peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) << 10
            return stalls, saves[1:], (peak - before) / (24 * 4 << 20)

    stalls, saves, copies = abreast.spawn(measure, 1)
    ratios = [stall / save for stall, save in zip(stalls, saves, strict=True)]
    print(f"A checkpoint of 101 MB stalls for {spread(stalls).strip()} ms, and the first for {stalls[0]:.0f} ms")
    print(f"  torch.save takes {spread(saves).strip()} ms; the ratio is {spread(ratios).strip()}")
    print(f"  peak memory grows by {copies:.2f} copies of the state")


def killed_again_and_again(folder):
    """Notes the time of each attempt's first step, and of the kill that ends it."""
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    with abreast.start(folder / "run", device="cpu", save_every=2) as run:
        model = network()
        run.attach(model=model, optimizer=(optimizer := torch.optim.AdamW(model.parameters())))
        data, times = TensorDataset(torch.randn(640, 1, 28, 28), torch.randint(10, (640,))), []
        for batch in run.batches(data, size=64, micro=32, steps=run.step + 9):
            for x, y in batch:
                batch.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
            times.append(time.time())
            if len(times) == 8 and run.rank == attempt % 2:
                with open(folder / "times", "a") as file:
                    print(json.dumps([times[0], time.time()]), file=file)
                if attempt < int(os.environ["TORCHELASTIC_MAX_RESTARTS"]):
                    os.kill(os.getpid(), 9)


def recovery(root):
    from launchers import LAUNCHERS

    print("From a SIGKILL to the end of the next step, with the MNIST network on 2 workers")
    for name, launcher in LAUNCHERS.items():
        (folder := root / name).mkdir()
        command = [*launcher, "--nproc-per-node=2", "--max-restarts=8", __file__, "--killed", folder]
        subprocess.run(command, check=True, capture_output=True, timeout=600)
        times = map(json.loads, (folder / "times").read_text().splitlines())
        print(f"  {name:9}{spread([after[0] - before[1] for before, after in pairwise(times)])} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (tracking, checkpoint, recovery)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)} (default: all)")
    parser.add_argument("--killed", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.killed:
        sys.exit(killed_again_and_again(arguments.killed))
    with tempfile.TemporaryDirectory() as temporary:
        for part in arguments.parts or parts:
            parts[part](Path(temporary))
