"""Measures the cost of logging, of a step's digest and of a checkpoint, and the time to recover from a kill.

python benchmarks/records.py [PART ...]
"""

import argparse
import json
import os
import signal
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
from rounds import quartiles, ratios, run_rounds
from torch import nn
from torch.utils.data import TensorDataset

import abreast
from abreast.recipes.mnist.training import network
from abreast.rundir.digests import RECORD_BYTES


def mnist_steps(folder):
    """Yield after each training step. With a folder, every step is also logged."""
    with abreast.start(folder, device="cpu") as run:
        model = network().to(memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        run.attach(model=model, optimizer=optimizer)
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
        return run_rounds({"plain": mnist_steps(None), "tracked": mnist_steps(root / "tracked")}, 600, seconds)

    times = abreast.spawn(compare, 2)
    extra = [100 * (ratio - 1) for ratio in ratios(times["tracked"], times["plain"])]
    step = statistics.median(times["plain"]) * 1e3
    print(f"Tracking with a log in every step adds {quartiles(extra).strip()} % to an MNIST step of {step:.1f} ms")


def digest(root):
    """So small a share drowns in the noise between two runs. So every other step of one run goes without a digest."""

    def measure():
        steps, times = mnist_steps(root / "digested"), ([], [])
        next(steps)
        digester = steps.gi_frame.f_locals["run"]._parts.digester
        receiver, hook = digester._receiver, digester._hook
        hooks = hook.hooks_dict_ref() if hook else {}
        note_update = hooks.get(hook and hook.id)
        for number in range(8000):
            is_on = number % 4 in (1, 2)  # Neither kind always follows the other.
            digester._is_on, digester._receiver = is_on, receiver if is_on else None
            if hook:
                hooks.pop(hook.id, None)
                hooks.update({hook.id: note_update} if is_on else {})
            began = time.perf_counter()
            next(steps)
            times[is_on].append(time.perf_counter() - began)
        return times

    without, digested = abreast.spawn(measure, 2)
    added = [100 * (ratio - 1) for ratio in ratios(digested, without)]
    eighths = [statistics.median(added[start : start + 500]) for start in range(0, len(added), 500)]
    step = statistics.median(without) * 1e3
    print(f"A digest of {RECORD_BYTES} bytes adds {quartiles(eighths).strip()} % to an MNIST step of {step:.1f} ms")


def checkpoint(root):
    """The stall is the time between the end of one batch and the start of the next."""

    def measure():
        with abreast.start(root / "large", device="cpu", save_every=1, keep=1) as run:
            model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(24)))
            run.attach(model=model)
            stalls, saves = [], []
            ended = None
            before = psutil.Process().memory_info().rss
            for batch in run.batches(range(99), size=1, micro=1, steps=13):
                if ended:
                    stalls.append((time.perf_counter() - ended) * 1e3)
                # Wait for abreast's background write, so that it does not slow down torch.save.
                while batch.step > 0 and not (root / f"large/checkpoints/step-{batch.step:08d}").exists():
                    time.sleep(0.01)
                time.sleep(0.3)
                began = time.perf_counter()
                torch.save(model.state_dict(), root / f"{batch.step}.pt")
                saves.append((time.perf_counter() - began) * 1e3)
                (root / f"{batch.step}.pt").unlink()
                ended = time.perf_counter()
            peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
            state_bytes = sum(parameter.nbytes for parameter in model.parameters())
            return stalls, saves[1:], (peak - before) / state_bytes

    stalls, saves, copies = abreast.spawn(measure, 1)
    print(f"A checkpoint of 101 MB stalls for {quartiles(stalls).strip()} ms, and the first for {stalls[0]:.0f} ms")
    print(f"  torch.save takes {quartiles(saves).strip()} ms; the ratio is {quartiles(ratios(stalls, saves)).strip()}")
    print(f"  peak memory grows by {copies:.2f} copies of the state")


def train_until_killed(folder):
    """Run one attempt. Write down the time of its first step, and of the kill that ends it."""
    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    with abreast.start(folder / "run", device="cpu", save_every=2) as run:
        model = network()
        optimizer = torch.optim.AdamW(model.parameters())
        run.attach(model=model, optimizer=optimizer)
        data = TensorDataset(torch.randn(640, 1, 28, 28), torch.randint(10, (640,)))
        times = []
        for batch in run.batches(data, size=64, micro=32, steps=run.step + 9):
            for x, y in batch:
                batch.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
            times.append(time.time())
            if len(times) == 8 and run.rank == attempt % 2:
                with open(folder / "times", "a") as file:
                    print(json.dumps({"first_step": times[0], "killed": time.time()}), file=file)
                if attempt < int(os.environ["TORCHELASTIC_MAX_RESTARTS"]):
                    os.kill(os.getpid(), signal.SIGKILL)


def recovery(root):
    from launchers import LAUNCHERS

    print("From a SIGKILL to the end of the next step, with the MNIST network on 2 workers")
    for name, launcher in LAUNCHERS.items():
        folder = root / name
        folder.mkdir()
        command = [*launcher, "--nproc-per-node=2", "--max-restarts=8", __file__, "--killed", folder]
        subprocess.run(command, check=True, capture_output=True, timeout=600)
        attempts = map(json.loads, (folder / "times").read_text().splitlines())
        gaps = [later["first_step"] - earlier["killed"] for earlier, later in pairwise(attempts)]
        print(f"  {name:9}{quartiles(gaps)} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (tracking, digest, checkpoint, recovery)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)} (default: all)")
    parser.add_argument("--killed", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.killed:
        train_until_killed(arguments.killed)
        sys.exit()
    with tempfile.TemporaryDirectory() as temporary:
        for part in arguments.parts or parts:
            parts[part](Path(temporary))
