"""`abreast run` against torchrun on an unmodified DDP script: start, memory, training, failures and restarts.

    python benchmarks/launchers.py [PART ...] [--data MNIST_FOLDER]

The two take turns. Memory is the proportional set size (PSS) of all processes, held after their first step.
"""

import argparse
import contextlib
import json
import math
import subprocess
import sys
import tempfile
import threading
import time
from itertools import pairwise
from pathlib import Path

import psutil
from figures import spread, turns

BIN, SCRIPT = Path(sys.executable).parent, Path(__file__).with_name("stock_ddp.py")
LAUNCHERS = {
    "torchrun": [BIN / "torchrun", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"],
    "abreast": [BIN / "abreast", "run"],
}


@contextlib.contextmanager
def job(launcher, workers, *arguments, flags=()):
    command = [*launcher, f"--nproc-per-node={workers}", *flags, SCRIPT, *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.terminate()
                process.communicate()


def run(launcher, workers, *arguments):
    """Returns the seconds that the whole process took."""
    began = time.perf_counter()
    with job(launcher, workers, *arguments) as process:
        said = process.communicate()[1]
        if process.returncode:
            sys.exit(said)
        return time.perf_counter() - began


def show(title, results, unit):
    ratios = [theirs / ours for theirs, ours in zip(results["torchrun"], results["abreast"], strict=True)]
    print(f"\n{title}; median (quartiles) of {len(ratios)} rounds")
    for name, own in results.items():
        print(f"  {name:9}{spread(own)} {unit}")
    print(f"  ratio    {spread(ratios)}")


def start(out, _):
    for workers in (2, 8):
        seconds = turns(LAUNCHERS, 5, lambda launcher, workers=workers: run(launcher, workers, "one_step", out))
        show(f"One step on {workers} workers, whole process", seconds, "s")


def memory(out, _):
    def megabytes(launcher, workers):
        with tempfile.TemporaryDirectory(dir=out) as own, job(launcher, workers, "one_step", own, "--hold") as process:
            while len(list(Path(own).iterdir())) < workers and process.poll() is None:
                time.sleep(0.1)
            root = psutil.Process(process.pid)
            return sum(one.memory_full_info().pss for one in [root, *root.children(recursive=True)]) / 1e6

    for workers in (2, 8):
        show(f"PSS on {workers} workers", turns(LAUNCHERS, 2, lambda one, n=workers: megabytes(one, n)), "MB")


def mnist(out, data):
    import torch

    from abreast.recipes.mnist import download, files
    from abreast.recipes.mnist.training import normalise

    sets = files.load(data or download.fetch())
    torch.save([tensor for one in sets for tensor in (normalise(one.tensors[0]), one.tensors[1])], out / "mnist.pt")

    def train(launcher):
        run(launcher, 2, "mnist", out)
        return json.loads((out / "result.json").read_text())

    results = turns(LAUNCHERS, 5, train)
    show("An epoch of MNIST on 2 workers", {name: [one[0] for one in own] for name, own in results.items()}, "s")
    (_, their_accuracy, theirs), (_, accuracy, ours) = results["torchrun"][0], results["abreast"][0]
    apart = max(abs(one - other) for one, other in zip(ours, theirs, strict=True))
    print(f"  accuracy {accuracy:.2%} against {their_accuracy:.2%}; the largest difference in a weight is {apart:.1g}")


def failures(out, _, patience=30):
    def until_told(launcher, fault):
        """Infinite, if the job had to be ended."""
        with job(launcher, 2, "faulty", out, "--fault", fault) as process:
            (alarm := threading.Timer(patience, process.terminate)).start()
            lines = [(time.time(), line) for line in process.stderr]
            process.wait()
            in_time = not alarm.finished.is_set()
            alarm.cancel()
        told = (when for when, line in lines if in_time and line.startswith(("abreast: ", "Root Cause")))
        return next(told, math.inf) - float((out / "fault").read_text())

    for fault in ("exception", "kill", "shape"):
        print(f"\nFrom a fault ({fault}) to the launcher's report, in 3 rounds")
        for name, own in turns(LAUNCHERS, 3, lambda launcher, fault=fault: until_told(launcher, fault)).items():
            print(f"  {name:9}" + ", ".join(f"{one:.2f} s" if one < math.inf else "hung" for one in own))


def restarts(out, _, kills=50):
    """A launcher that takes no step for a minute has failed to recover."""
    print(f"\n{kills} kills in a row on 2 workers; from one attempt's step to the next one's")
    for name, launcher in LAUNCHERS.items():
        (steps := out / "steps").write_text("")
        with job(launcher, 2, "restarted", out, f"--kills={kills}", flags=[f"--max-restarts={kills}"]) as process:
            while process.returncode is None and time.time() - steps.stat().st_mtime < 60:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.communicate(timeout=1)
        times = list(map(float, steps.read_text().split()))
        gaps = [later - earlier for earlier, later in pairwise(times)]
        print(f"  {name:9}{len(gaps)} recovered" + (f" in {spread(gaps).strip()} s" if len(gaps) > 1 else ""))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (start, memory, mnist, failures, restarts)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)} (default: all)")
    parser.add_argument("--data", type=Path, help="MNIST's folder (default: download it)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for part in arguments.parts or parts:
            parts[part](Path(folder), arguments.data)
