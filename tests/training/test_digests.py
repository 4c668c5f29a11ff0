"""The digest of each step, and what a resumed run does with it."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from commands import document
from marks import slow
from simulated import device as simulated
from spiky import train
from torch import nn
from workers import agreed, outcomes

import abreast
from abreast._utils.model_index import ModelIndex
from abreast.plan import MicroBatch
from abreast.rundir.digests import Digests
from abreast.tracking.checksums import WeightSampler, data_checksum


def recorded(folder):
    return Path(folder, "digests.bin").read_bytes()


def test_every_step_has_one_in_under_100_bytes():
    train("run")
    digests = Digests(Path("run"))
    assert digests.is_known.tolist() == [True] * 20
    assert len(recorded("run")) / 20 < 100
    assert len({digests.get(step).weights for step in range(1, 21)}) == 20
    assert (digests.get(20).lr, digests.get(20).samples) == (0.05, 24)


@pytest.mark.parametrize(("devices", "flags"), [(0, []), slow(0, ["--shard"]), slow(3, [])])
def test_they_do_not_depend_on_the_workers(devices, flags):
    one, three = Path("one").absolute(), Path("three").absolute()
    agreed(1, train, one, devices=devices)
    agreed(3, train, three, *flags, devices=devices)
    assert recorded(one) == recorded(three)
    assert Digests(one).is_known.sum() == 20


@pytest.mark.slow
def test_on_a_device_they_add_no_wait():
    def waits(folder):
        with abreast.start(folder) as run, simulated.counting() as counts:
            model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(run.device)
            run.attach(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters(), 0.1)))
            starts = []
            for batch in run.batches(torch.randn(64, 4), size=8, micro=4):
                starts.append(len(counts.syncs))
                for x in batch:
                    batch.backward(model(x).square().mean())
                optimizer.step()
                optimizer.zero_grad()
        return np.diff(starts).tolist()

    folder = Path("run").absolute()
    assert agreed(1, waits, folder, devices=1) == agreed(1, waits, None, devices=1)
    assert Digests(folder).is_known.sum() == 8


def test_a_failure_within_an_update_raises_no_false_alarm(capsys):
    train("whole")
    with pytest.raises(ValueError, match="planted"):
        train("run", "--fail", 9)
    assert Digests(Path("run")).is_known.sum() == 8
    train("run")
    assert "done again" not in capsys.readouterr().err
    assert recorded("run") == recorded("whole")


def test_a_step_that_is_done_again_with_other_bits_is_told_once(capsys):
    with pytest.raises(ValueError, match="planted"):
        train("run", "--fail", 10)
    with pytest.raises(ValueError, match="planted"):
        train("run", "--fail", 7)  # This attempt ends earlier, and must leave the first one's later digests.
    train("run", "--slow-down", 8)
    said = capsys.readouterr().err
    assert said.count("was done again") == 1
    assert "step 8 was done again, and gave other bits" in said
    assert "lr is 0.05 against 0.025" in said
    assert document("run")["attempts"][-1]["different_step"] == 8
    train("whole", "--slow-down", 8)
    assert recorded("run") == recorded("whole")


def test_a_change_that_was_asked_for_is_no_alarm(capsys):
    with pytest.raises(ValueError, match="planted"):
        train("run", "--fail", 9)
    train("fork", "--fork", "run", "--lr", 0.01)
    train("run", "--resume", "adapt", "--lr", 0.01)
    assert "done again" not in capsys.readouterr().err
    assert recorded("fork") == recorded("run")


@pytest.mark.slow
def test_after_a_kill_they_are_those_of_an_uninterrupted_run():
    folder = Path("run").absolute()
    outcomes(2, train, folder, "--kill", 13)
    train(folder)
    train("whole")
    assert recorded(folder) == recorded("whole")


def test_a_new_run_does_not_inherit_them():
    train("run")
    train("run", "--resume", "never", "--seed", 1, "--steps", 3)
    assert Digests(Path("run")).is_known.sum() == 3
    assert Digests(Path("run/earlier-1")).is_known.sum() == 20


def test_damage_is_told_from_a_step_without_a_digest():
    train("run")
    with open("run/digests.bin", "r+b") as file:
        os.pwrite(file.fileno(), bytes(40), 80)
        os.pwrite(file.fileno(), b"\xff\xfe", 209)
    digests = Digests(Path("run"))
    assert np.flatnonzero(~digests.is_known).tolist() == [2, 5]
    assert "1 of its 20 records" in digests.problems[0]


def test_every_tensor_of_a_large_model_counts_and_odd_ones_do_no_harm():
    odd = [torch.eye(3).to_sparse(), torch.ones(1).expand(1 << 30), torch.empty(0), torch.empty(9, device="meta")]
    tensors = [torch.randn(300, 300), torch.randn(5).bfloat16(), torch.randn(2, 9, 4, 4), torch.tensor(3)]
    tensors[2] = tensors[2].contiguous(memory_format=torch.channels_last)
    model = ModelIndex({str(number): tensor for number, tensor in enumerate(odd + tensors)})
    sampler, seen = WeightSampler(torch.device("cpu")), set()
    for tensor in [torch.ones(1), *tensors]:
        tensor += 1
        seen.add(sampler.take(model))
    tensors[1].data = tensors[1] + 1
    assert len(seen | {sampler.take(model)}) == 6


@pytest.mark.parametrize("shape", [(4, 6), (32, 1, 28, 28), (16, 3, 224, 224)])
def test_each_sample_counts_in_the_checksum_of_the_data(shape):
    images = torch.randn(shape)
    seen = set()
    for image in [torch.ones(1), *images]:
        image *= 2
        seen.add(data_checksum([MicroBatch(0, len(images), {"x": [images], "text": "\ud800", "other": None})]))
    assert len(seen) == len(images) + 1
