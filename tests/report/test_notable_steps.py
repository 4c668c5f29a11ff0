"""Spikes, and the step at which runs part, on the page of `abreast report`."""

import math
from pathlib import Path

import numpy as np
import pytest
from folders import attempt, logged, write_run
from pages import report

from abreast.report.sections.steps import find_spikes
from abreast.rundir.digests import DigestWriter, StepDigest


def falling(steps):
    noise = np.random.default_rng(0).normal(0, 0.1, steps)
    return 2 + 8 * np.exp(-np.arange(steps) / 20) + noise


def with_digests(name, losses, lr=0.1, **run):
    folder = Path(write_run(name, **run))
    writer = DigestWriter(folder)
    for step, loss in enumerate(losses, 1):
        writer.write(step, StepDigest(loss, step, 8, lr, 0, 0, 0))
    writer.close()
    return folder


@pytest.mark.parametrize("losses", [falling(1), falling(100_000), np.zeros(50), np.full(50, math.nan), -falling(500)])
def test_an_ordinary_curve_has_no_spike(losses):
    assert find_spikes(losses) == []


def test_a_spike_is_found_at_its_first_step():
    losses = falling(3000)
    losses[[30, 1500, 1501, 1502]] += 4
    losses[2000:2100] = math.nan
    assert [index for index, _ in find_spikes(losses)] == [30, 1500, 2000]


def test_a_spike_has_the_command_that_replays_it():
    losses = falling(300)
    losses[199] = 50
    script = with_digests("my run", losses)
    recipe = with_digests("recipe", losses, attempts=[attempt(command=["abreast", "train", "toy"])])
    old = write_run("old", history=[logged(step, loss=loss) for step, loss in enumerate(losses.tolist(), 1)])
    text = report(script, recipe, old).text
    assert "abreast replay 'my run' --step 200 train.py --data 'my data'" in text
    assert "abreast replay recipe --step 200 old At step 200" in text
    assert "abreast replay old --step 200 train.py" in text


def test_a_comparison_says_where_each_run_parts_from_the_first():
    losses = falling(10)
    runs = with_digests("a", losses), with_digests("b", losses), with_digests("c", [*losses[:6], 1.0], lr=0.2)
    text = report(*runs).text
    assert "a against b The runs agree up to step 10." in text
    assert "a against c The runs part at step 7" in text
    assert "learning rate: lr is 0.1 against 0.2" in text
    assert "abreast diff a c" in text
