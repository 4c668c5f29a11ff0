"""Times `abreast report`, `abreast runs` and `abreast diff` on runs of a million steps, and measures the report's size.

    python benchmarks/report.py [--steps N] [--rounds R] [--keep FOLDER]

The run is generated: three metrics at every step, an evaluation and a text sample every 1,000 steps, 300 layers
every 1,000 steps, 8 ranks and 3 attempts. Times are those of the whole command, Python's start included.
`diff` compares it with a run that parts from it in the last step, and with a copy that has no digests.
"""

import argparse
import json
import math
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rounds import quartiles, run_rounds

from abreast.rundir.digests import DigestWriter, StepDigest

LAYERS = 300
RANKS = 8
ATTEMPTS = 3
BATCH = 256
EVALUATION_INTERVAL = 1000
BEGAN = 1.79e9
STEPS_PER_SECOND = 20


def history(steps):
    smoothed = 5.0
    for step in range(1, steps + 1):
        loss = 1.2 + 4 / (1 + step / 2000) ** 0.5 + random.gauss(0, 0.05)
        if random.random() < 5e-6:  # A rare spike.
            loss += 3
        smoothed += (loss - smoothed) / 50
        rate = 3e-4 * min(step / 2000, 0.5 + 0.5 * math.cos(math.pi * step / steps))
        row = {"step": step, "samples": step * BATCH, "tokens": step * BATCH * 128, "smoothed_loss": smoothed}
        yield row | {"values": {"loss": loss, "gradient_norm": random.lognormvariate(0, 0.2), "learning_rate": rate}}
        if step % EVALUATION_INTERVAL == 0:
            yield row | {"values": {"bits_per_byte": smoothed / math.log(2), "sample": f"print({step})\n" * 20}}


def layers(steps):
    for step in range(EVALUATION_INTERVAL, steps + 1, EVALUATION_INTERVAL):
        row = {"step": step}
        for kind in ("parameter", "gradient", "activation"):
            sizes = [random.lognormvariate(-layer / 60 - 2 * step / steps, 0.2) for layer in range(LAYERS)]
            row[kind] = {
                f"model.blocks.{layer}.linear": [size / 50, size, 4 * size] for layer, size in enumerate(sizes)
            }
        yield row


def timing(steps):
    for step in range(100, steps + 1, 100):
        seconds = random.gauss(100 / STEPS_PER_SECOND, 0.1)
        shares = [random.gauss(0.85 if rank == 5 else 0.7, 0.01) for rank in range(RANKS)]
        yield {
            "attempt": (step - 1) * ATTEMPTS // steps,
            "time": BEGAN + step / STEPS_PER_SECOND,
            "step": step,
            "total_steps": steps,
            "samples": 100 * BATCH,
            "seconds": seconds,
            "ranks": [[seconds * part for part in (0.03, share, 0.06, 0.91 - share)] for share in shares],
        }


def generate(folder, steps):
    random.seed(0)
    folder.mkdir(parents=True)
    starts = [steps * index // ATTEMPTS for index in range(ATTEMPTS)]
    attempts = [
        {"began": BEGAN + step / STEPS_PER_SECOND, "state": "running", "from_step": step, "workers": RANKS}
        for step in starts
    ]
    run = {"format": 1, "id": "0", "name": "long", "state": "running", "config": {"size": BATCH}, "attempts": attempts}
    (folder / "run.json").write_text(json.dumps(run))
    for name, rows in {"history": history(steps), "layers": layers(steps), "timing": timing(steps)}.items():
        with open(folder / f"{name}.jsonl", "w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def write_digests(folder, steps, last_weights):
    writer = DigestWriter(folder)
    for step in range(1, steps + 1):
        writer.write(step, StepDigest(1 + 1 / step, step if step < steps else last_weights, BATCH, 3e-4, 0, 0, step))
    writer.close()


def seconds_of(arguments):
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "abreast", *arguments], stdout=subprocess.PIPE, text=True)
    assert done.returncode == int("The runs part" in done.stdout)
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3, choices=range(2, 100), metavar="R")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder for the run and its report")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch, "long")).absolute()
        generate(folder, options.steps)
        print(f"{options.steps:,} steps in {sum(path.stat().st_size for path in folder.iterdir()) / 1e6:.0f} MB")
        old, other = (
            shutil.copytree(folder, Path(scratch, name), copy_function=os.symlink) for name in ("old", "other")
        )
        write_digests(folder, options.steps, last_weights=0)
        write_digests(other, options.steps, last_weights=1)
        page = folder / "report.html"
        commands = {"report": ["report", folder, "-o", page], "runs": ["runs", folder]}
        commands |= {"diff": ["diff", folder, other], "diff, without digests": ["diff", folder, old]}
        for name, seconds in run_rounds(commands, options.rounds, seconds_of).items():
            print(f"abreast {name:22} {quartiles(seconds)} seconds, median and quartiles")
        print(f"The page has {page.stat().st_size / 1e6:.2f} MB.")


if __name__ == "__main__":
    main()
