"""Scaling studies with made-up times."""

from abreast.scale.measurement import Measurement
from abreast.scale.study import Study
from abreast.scale.timeline import RankInfo, TimedStep, Timeline
from abreast.scale.trials import LinkCost, StudyOptions


def made_up(loads, *, micro=8, optimizer=0.0, sums=0.0, weak=False, gradient_bytes=10**7):
    """A study whose ranks take a millisecond for each of their samples."""
    study = Study(StudyOptions("train.py", [], False, list(map(len, loads)), weak))
    study.links = {"auto": LinkCost(1e-5, 1e10), "gloo": LinkCost(1e-3, 1e9)}
    for point, samples in zip(study._points, loads, strict=True):
        met = max(samples) / 1e3 + sums * (len(samples) > 1)
        steps = [
            TimedStep(0, met + optimizer, own, [("collective", own / 1e3, met), ("optimizer", met, met + optimizer)])
            for own in samples
        ]
        info = RankInfo(is_stock=False, gradient_bytes=gradient_bytes, micro=micro)
        point.trials.append(Measurement([Timeline([step] * 4, info) for step in steps], 1))
    return study
