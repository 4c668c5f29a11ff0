"""The keys that `abreast scale --json` writes, which other programs read."""

from abreast.scale import prediction, results
from abreast.scale.measurement import Measurement
from abreast.scale.study import Study
from abreast.scale.timeline import RankInfo, TimedStep, Timeline
from abreast.scale.trials import LinkCost, StudyOptions

KEYS = {
    "top": "command stock_script scaling steps warmup cores hosts gradient_bytes points failed verdict links "
    "predictions",
    "points": "workers batch seconds step_seconds samples_per_second spread speedup efficiency shares peak_bytes "
    "peak_device_bytes slowest_rank slowest_lead slowest_host lacks repeats measured_steps ranks",
    "failed": "workers error",
    "verdict": "limit share evidence remedy",
    "predictions": "workers hosts link_bits_per_second step_seconds communication_seconds samples_per_second "
    "efficiency lacks",
}


def test_the_keys_and_their_order():
    study = Study(StudyOptions("train.py", [], False, [1, 2]))
    study.links = {"auto": LinkCost(1e-5, 1e10), "gloo": LinkCost(1e-3, 1e9)}
    study._points[0].trials.append(Measurement([Timeline([TimedStep(0, 1, 8)] * 4, RankInfo())], 1))
    study._points[1].error = "planted"
    document = results.document(study, prediction.predict(study, [4], []))
    assert list(document) == KEYS["top"].split()
    for name in ("points", "failed", "verdict", "predictions"):
        assert list(document[name][0]) == KEYS[name].split()
    assert document["links"]["gloo"] == {"latency": 1e-3, "bytes_per_second": 1e9}
    (point,) = document["points"]
    assert list(point["shares"]) == list(point["ranks"][0]) == ["data", "compute", "communication", "waiting"]
    assert (list(point["seconds"]), list(point["spread"])) == (["min", "mean", "max"], ["min", "max"])
