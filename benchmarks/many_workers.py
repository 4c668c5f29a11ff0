"""Counts a step's messages, bytes and rounds on a simulated group, and compares them with docs/many-workers.md.

    python benchmarks/many_workers.py [--workers 64 1024] [--one-group] [--python]

The workers are threads that run abreast's own Gloo transport, above process groups that count. The exit status is 1 if
a count differs from its formula. The times on a network are estimates from those formulas, and are not measured.
"""

import argparse
import json
import math
import sys
import time
from functools import partial
from itertools import accumulate
from operator import mul
from pathlib import Path

import torch
from torch import nn

from abreast._utils.model_index import ModelIndex
from abreast.accelerator import CPU, Readback
from abreast.comm import Communicator, Place, Span, c10d, connect, grid
from abreast.engine import GradientEngine
from abreast.engine.buffer_changes import merge_changes
from abreast.engine.module_buffers import BufferTracker
from abreast.errors import Notices
from abreast.plan import HostSplitter, MicroBatch, make_plan
from abreast.tracking.stopwatch import Stopwatch, Times
from abreast.training.exchange import StepReport, summarize

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/helpers"))
from simulated.counting import simulate

ACTIVITY = "training step 1000"
HEAD_BYTES = 1032
COUNTED_BYTES, COUNTED_CHUNKS = 256 << 10, 4
ESTIMATED_BYTES, ESTIMATED_CHUNKS = 100e6, 12
ROUND_SECONDS, MESSAGE_SECONDS, BYTES_PER_SECOND = 50e-6, 10e-6, 25e9 / 8
RESNET_50_CHANNELS = [64, *(c for w, n in [(64, 3), (128, 4), (256, 6), (512, 3)] for c in [w, w, 4 * w] * n + [4 * w])]


def row_sizes(workers, one_group):
    return [workers] if workers <= 16 or one_group else [8, *row_sizes(workers // 8, one_group)]


def exchange_formulas(workers, sizes, report_bytes):
    if len(sizes) == 1:
        hops = workers - 1
        return {
            "rounds": hops,
            "messages of rank 0": 2 * hops,
            "bytes to rank 0": hops * HEAD_BYTES,
            "messages of all": 2 * workers * hops,
            "bytes of all": workers * hops * HEAD_BYTES,
        }
    peers = [workers // before for before in accumulate(sizes[:-1], mul, initial=1)]
    bits = workers.bit_length() - 1
    climbing = sum(workers - workers // size for size in sizes) * (report_bytes + 8)
    return {
        "rounds": 2 * len(sizes) + bits,
        "messages of rank 0": sum(size - 1 for size in sizes) + bits,
        "bytes to rank 0": (workers - 1) * (report_bytes + 8) + 16 * sum(size - 1 for size in sizes),
        "messages of all": 2 * (workers - 1) + sum(map(mul, peers, [size - 1 for size in sizes])),
        "bytes of all": climbing + (workers - 1) * (16 + HEAD_BYTES),
    }


def sum_formulas(workers, sizes, nbytes, chunks):
    messages, sent = 3 * chunks * sum(size - 1 for size in sizes), 2 * nbytes * (workers - 1) // workers
    return {
        "rounds": chunks * sum(sizes),
        "messages of rank 0": messages,
        "bytes to rank 0": sent,
        "messages of all": workers * messages,
        "bytes of all": workers * sent,
    }


def estimate(counts):
    transfer = counts["bytes to rank 0"] / BYTES_PER_SECOND
    return counts["rounds"] * ROUND_SECONDS + counts["messages of rank 0"] * MESSAGE_SECONDS + transfer


def make_report():
    """A real report of one micro-batch with a loss, and the function that summarizes such reports."""
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(80)))  # About as many parameter tensors as ResNet-50 has.
    engine = GradientEngine(connect(Place(0, 1, 0, 1), "auto", CPU), CPU, Notices(0))
    gradients = engine.begin_pass(ModelIndex({"model": model}), micro_batches=1, samples=32, seed=0)
    for data in gradients.accumulate([MicroBatch(number=0, samples=32, data=torch.ones(32, 2))]):
        gradients.backward(model(data).square().mean())
    report = StepReport(gradients.report(), "", 0, Times(*[math.pi] * 5), None, 2**31).pack()
    return report, partial(summarize, gradients, Stopwatch(1))


def sum_gradients(comm):
    reducer = c10d.C10dReducer(comm)
    (slot,) = reducer.allocate(COUNTED_BYTES, [1] * comm.workers, CPU)
    slot.view(torch.float32).fill_(1)
    reducer.reduce(make_plan(4 * comm.workers, comm.workers), [Span(torch.float32, 0, COUNTED_BYTES)], 1.0)
    assert (slot.view(torch.float32) == comm.workers).all()


def compare(title, counts, formulas):
    """Prints both, and returns whether they agree."""
    found = {
        "rounds": max(one.rounds for one in counts),
        "messages of rank 0": counts[0].messages,
        "bytes to rank 0": counts[0].received_bytes,
        "messages of all": sum(one.messages for one in counts),
        "bytes of all": sum(one.sent_bytes for one in counts),
        "sockets of a worker": max(one.sockets for one in counts),
    }
    print(f"  {title:<40}{'counted':>16}{'formula':>16}")
    for name, expected in formulas.items():
        print(f"    {name:<38}{found[name]:>16,}{expected:>16,}{'' if found[name] == expected else '  DIFFERS'}")
    return all(found[name] == expected for name, expected in formulas.items())


def count_step(workers, one_group):
    sizes = row_sizes(workers, one_group)
    report, function = make_report()
    report_bytes = len(json.dumps((ACTIVITY, report, "combine")))
    print(f"{workers:,} workers in groups of {' x '.join(map(str, sizes))}")
    exchange = exchange_formulas(workers, sizes, report_bytes)
    _, counts = simulate(workers, lambda comm: comm.combine(ACTIVITY, report, function))
    sockets = {"sockets of a worker": sum(size - 1 for size in sizes)}
    agrees = compare(f"exchange of reports of {report_bytes} bytes", counts, exchange | sockets)
    _, counts = simulate(workers, sum_gradients)
    formulas = sum_formulas(workers, sizes, COUNTED_BYTES, COUNTED_CHUNKS)
    agrees &= compare(f"sum of {COUNTED_BYTES:,} bytes", counts, formulas)
    large = sum_formulas(workers, sizes, ESTIMATED_BYTES, ESTIMATED_CHUNKS)
    print(f"  estimate: {estimate(exchange) * 1e3:.1f} ms for the exchange, {estimate(large) * 1e3:.0f} ms for 100 MB")
    return agrees


class AmongClones(Communicator):
    """Rank 0 of workers that all say what it does, and at once."""

    def __init__(self, workers):
        self.rank, self.workers, self.relays = 0, workers, grid.is_many(workers)
        self.hosts = tuple((rank,) for rank in range(workers))

    def gather(self, message):
        return [message] * self.workers

    def broadcast_bytes(self, data):
        pass


def time_python(workers):
    comm, (report, function) = AmongClones(workers), make_report()
    norms = nn.ModuleList(map(nn.BatchNorm1d, RESNET_50_CHANNELS))
    model = ModelIndex({"model": norms})
    tracker = BufferTracker(model, Readback())
    for norm in norms:
        norm(torch.randn(2, norm.num_features))
    tracker.record(0, 2)
    tracker.read_changes()
    rows = tuple(tuple(range(first, first + 8)) for first in range(0, workers, 8))
    jobs = {
        "summarizing the reports": partial(comm.combine, ACTIVITY, report, function),
        "making and splitting a new plan": lambda: HostSplitter(rows, 0).split(
            make_plan.__wrapped__(4 * workers, workers)
        ),
        "merging ResNet-50's BatchNorm statistics": partial(
            merge_changes, comm, tracker.changes, model, CPU, partial(tracker.apply, device=CPU)
        ),
    }
    for name, job in jobs.items():
        print(f"  measured: {min(seconds_of(job) for _ in range(5)) * 1e3:.1f} ms on rank 0 for {name}")


def seconds_of(job):
    began = time.thread_time()
    job()
    return time.thread_time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workers", type=int, nargs="+", default=[64, 1024], choices=[2**n for n in range(3, 11)])
    parser.add_argument("--one-group", action="store_true", help="do without rows, as up to 16 workers do")
    parser.add_argument("--python", action="store_true", help="also time the Python work of rank 0")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if arguments.one_group:
        grid.ROW = max(arguments.workers)
    agrees = True
    for workers in arguments.workers:
        agrees &= count_step(workers, arguments.one_group)
        if arguments.python:
            time_python(workers)
    sys.exit(0 if agrees else 1)


if __name__ == "__main__":
    main()
