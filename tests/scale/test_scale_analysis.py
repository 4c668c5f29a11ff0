"""The parts of a study that run no job: its verdict, its prediction, and where it puts workers."""

import pytest
from studies import made_up

from abreast._utils import cores
from abreast.scale import prediction
from abreast.scale.bottlenecks import find_bottlenecks
from abreast.scale.measurement import Measurement
from abreast.scale.timeline import RankInfo, TimedStep, Timeline
from abreast.scale.trials import StudyOptions


@pytest.mark.parametrize(
    ("study", "limit", "remedy"),
    [
        (made_up([[64], [32, 32]], sums=1e-4), "compute", "Add workers"),
        (made_up([[64], [32, 32]], sums=0.02), "communication", "Raise the batch size"),
        (made_up([[64], [32, 32]], sums=1e-4, optimizer=0.03), "optimizer", "shard_optimizer=True"),
        (made_up([[64], [64, 0]], micro=64), "uneven-shares", "micro=32"),
    ],
    ids=range(4),
)
def test_the_verdict(monkeypatch, study, limit, remedy):
    monkeypatch.setattr(cores, "count", lambda: 2)
    assert [(finding.limit, remedy in finding.remedy) for finding in find_bottlenecks(study)] == [(limit, True)]


def test_the_prediction(monkeypatch):
    monkeypatch.setattr(cores, "count", lambda: 2)
    found = prediction.predict(made_up([[64], [32, 32]], optimizer=0.01), [4, 16], [1e8])
    steps = {(one.workers, one.link_bits_per_second): one.step_seconds for one in found}
    assert steps[4, None] == pytest.approx(0.01 + 0.016 + 3e-5 + 1.5e7 / 1e10)
    assert steps[16, None] == pytest.approx(0.01 + 0.008 + 15e-5 + 1.875e7 / 1e10)  # Half of them have no micro-batch.
    assert steps[2, 1e8] == pytest.approx(0.01 + 0.032 + 1e-3 + 0.8 * 1538 / 1448)


def test_workers_are_spread_evenly_over_the_hosts():
    options = StudyOptions("train.py", [], False, [1, 3], hosts=["a", "me@fd00::2"], host_flags=["--ssh=rsh"])
    assert options.placement(1) == ["--hosts", "a:1", "--ssh=rsh"]
    assert options.placement(3) == ["--hosts", "a:2,me@[fd00::2]:1", "--ssh=rsh"]


def test_a_slow_rank_is_named_although_it_is_given_less_and_nobody_waits(monkeypatch):
    monkeypatch.setattr(cores, "count", lambda: 2)
    study = made_up([[64], [48, 48]])
    relieved = [TimedStep(0, 0.049, 48, [("collective", 0.048, 0.049)])]
    relieved.append(TimedStep(0, 0.049, 16, [("collective", 0.047, 0.049)], slowdown=3))
    timelines = [Timeline([step] * 4, RankInfo(is_stock=False, micro=4)) for step in relieved]
    study._points[1].trials[:] = [Measurement(timelines, 1)]
    (found,) = find_bottlenecks(study)
    assert (found.limit, study._points[1].typical.slowest_rank) == ("slow-rank", 1)
    assert "Rank 1 is slow: on 2 workers, a micro-batch takes it 3.0 times as long" in found.evidence
