"""What only a real GPU can show. `make gpu` runs these tests there.

So that a mistake in one of them does not waste time on a GPU, each also runs as a slow test on a stand-in: the
simulated device, or the CPU if it needs the launcher.
"""

from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import spiky
import torch
import torch.nn.functional as F
from cases import bits
from commands import summary
from jobs import launch, script
from simulated import device as simulated
from simulated import group as simulated_group
from torch import nn
from workers import agreed

import abreast
from abreast.comm import Transport
from abreast.comm.bootstrap.agreement import agree
from abreast.comm.nccl import NcclCommunicator, NcclReducer
from abreast.rundir.digests import Digests


class Devices(NamedTuple):
    kind: str
    count: int

    @property
    def first(self):
        return f"{self.kind}:0"

    def agreed(self, workers, fn, **options):
        return agreed(workers, fn, devices=self.count if self.kind == simulated.NAME else 0, **options)

    def require_two(self):
        if self.count < 2:
            pytest.skip("NCCL needs two GPUs")


GPUS = Devices("cuda", torch.cuda.device_count())


def on_gpus_and(stand_in):
    real = [pytest.mark.cuda, pytest.mark.skipif(not GPUS.count, reason="there is no CUDA GPU")]
    cases = [
        pytest.param(GPUS, marks=real, id="cuda"),
        pytest.param(stand_in, marks=pytest.mark.slow, id=stand_in.kind),
    ]
    return pytest.mark.parametrize("devices", cases)


in_workers = on_gpus_and(Devices(simulated.NAME, 2))
under_the_launcher = on_gpus_and(Devices("cpu", 2))


def train(device, folder=None, steps=8, sync_mode="default", **settings):
    """Returns the model's bits, and the name of the transport."""
    with abreast.start(folder, device=device, **settings) as run:
        model = nn.Sequential(
            nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(288, 5)
        )
        run.attach(model=model.to(run.device), optimizer=(optimizer := torch.optim.AdamW(model.parameters())))
        data = torch.utils.data.TensorDataset(torch.randn(103, 3, 8, 8), torch.randint(-3, 5, [103]).clamp(min=-1))
        for batch in run.batches(data, size=21, micro=3, steps=steps):
            for x, y in batch:
                set_sync_mode(run.device, sync_mode if batch.step else "default")
                batch.backward(F.cross_entropy(model(x), y, ignore_index=-1), (y >= 0).sum())
                set_sync_mode(run.device, "default")
            optimizer.step()
            optimizer.zero_grad()
        assert all(parameter.isfinite().all() for parameter in model.parameters())
        state = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
        return bits(state), run._parts.logger._transport.name


def set_sync_mode(device, mode):
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode(mode)


@cache  # Each job on a GPU takes seconds to start.
def bits_of_one(devices, precision):
    return devices.agreed(1, lambda: train(devices.kind, precision=precision))[0]


@in_workers
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_workers_on_one_gpu_give_the_bits_of_one(devices, precision):
    found = devices.agreed(3, lambda: train(devices.first, precision=precision))
    assert found == (bits_of_one(devices, precision), "staged shm")


@in_workers
def test_nccl_with_one_rank_gives_them_too(devices):
    """One GPU is enough to show that NCCL takes abreast's calls, and that the streams wait for each other."""

    def connect(place, _choice, device):
        comm = NcclCommunicator(agree(place, "nccl", device), device)
        return Transport("nccl", comm, NcclReducer(comm))

    def work():
        with mock.patch("abreast.training.start.connect", connect):
            train(devices.kind, exact=False)
            found = train(devices.kind)
        assert devices.kind == "cuda" or set(simulated_group.issued) >= {"allreduce", "alltoall", "allgather"}
        return found

    assert devices.agreed(1, work) == (bits_of_one(devices, "float32"), "nccl")


@in_workers
def test_a_gpu_each_is_nccl(devices):
    devices.require_two()
    assert devices.agreed(devices.count, lambda: train(devices.kind)) == (bits_of_one(devices, "float32"), "nccl")


@in_workers
@pytest.mark.parametrize("transport", ["gloo", "hosts"])
def test_other_transports_give_them_too(devices, transport):
    assert devices.agreed(3, lambda: train(devices.first), transport=transport)[0] == bits_of_one(devices, "float32")


@in_workers
def test_a_sharded_optimizer_gives_them_too(devices):
    assert devices.agreed(2, lambda: train(devices.kind, shard_optimizer=True))[0] == bits_of_one(devices, "float32")


@in_workers
def test_the_host_never_waits_inside_a_micro_batch(devices):
    assert devices.agreed(1, lambda: train(devices.kind, sync_mode="error"))[0] == bits_of_one(devices, "float32")


@in_workers
def test_checkpoints_move_between_the_cpu_and_the_gpu(devices):
    def work():
        for steps, device in [(3, "cpu"), (6, devices.kind), (9, "cpu")]:
            train(device, "moved", steps)
            assert summary("moved")["steps"] == steps
        train(devices.kind, "resumed", 4)

    devices.agreed(2, work)
    assert devices.agreed(1, lambda: train(devices.kind, "resumed"))[0] == bits_of_one(devices, "float32")


@in_workers
def test_an_operation_without_a_deterministic_kernel_is_explained(devices):
    def work():
        with pytest.raises(abreast.UsageError, match="no deterministic kernel"), abreast.start() as run:
            torch.ones(2, device=run.device).put_(
                torch.zeros(2, device=run.device).long(), torch.ones(2).to(run.device)
            )

    devices.agreed(1, work)


LINEAR = """
    import abreast, torch
    with abreast.start() as run:
        model = torch.nn.Linear(512, 512).to(run.device)
        run.attach(model=model, optimizer=(optimizer := torch.optim.AdamW(model.parameters())))
        for batch in run.batches(torch.randn(64, 512), size=8, micro=4, steps=10**6):
            for x in batch:
                batch.backward(model(x).square().mean())
            optimizer.step()
            optimizer.zero_grad()
"""


@under_the_launcher
def test_a_study_reports_the_memory_of_the_gpu(devices):
    output = launch(script(LINEAR), "--workers", 1, "--repeats", 1, "--steps", 10, command="scale").out
    assert (", GPU " in output) == (devices.kind == "cuda")


@under_the_launcher
def test_a_recipe_runs(devices):
    pytest.importorskip("tyro")
    launch("toy", "-n", 2, "--device", devices.kind, "--out", "run", "--steps", 20, command="train")
    assert summary("run")["steps"] == 20


@under_the_launcher
def test_a_spike_on_three_workers_is_replayed_on_one(devices, monkeypatch):
    monkeypatch.setenv("ABREAST_DEVICE", devices.kind)
    words = spiky.__file__, "run", "--corrupt", 300
    launch("-n", 3, *words)
    said = launch("run", "--step", 11 + Digests(Path("run")).losses[10:].argmax(), *words, command="replay").out
    assert "matches the record" in said
    assert f"sample {spiky.CORRUPT}" in said


STOCK = """
    import os, sys, time, torch, torch.distributed as dist
    device = torch.device(sys.argv[1], rank := int(os.environ["LOCAL_RANK"]))
    torch.get_device_module(device).set_device(device)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    for step in range(2):
        time.sleep(600 * rank * step)
        dist.all_reduce(total := torch.ones(1, device=device))
        total.item()
"""


@under_the_launcher
def test_a_hang_in_nccl_is_explained(devices):
    devices.require_two()
    timeout, waiting = (20, "waiting in NCCL's collective") if devices.kind == "cuda" else (3, "waiting")
    report = launch("-n", 2, "--hang-timeout", timeout, "--shutdown-timeout", 1, script(STOCK), devices.kind, status=1)
    assert f"rank 0: {waiting}" in report.err
    assert "rank 1: running at" in report.err
