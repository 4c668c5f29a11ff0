"""The probes, which observe a script from inside its processes. The launcher calls `install` before the script starts.

No probe makes a collective, draws a random number or changes a tensor.
"""

from abreast.check.config import CheckProbeConfig
from abreast.check.probe import process
from abreast.check.probe.budget import Budget
from abreast.check.probe.collectives import CollectiveProbe
from abreast.check.probe.library import LibraryProbe
from abreast.check.probe.loaders import LoaderProbe
from abreast.check.probe.model.forwards import ForwardProbe
from abreast.check.probe.model.optimizers import OptimizerProbe
from abreast.check.probe.model.steps import StepProbe
from abreast.check.probe.model.weights import WeightTracker
from abreast.check.probe.randomness import RngTracer
from abreast.launch.file_rollback import FileBackup
from abreast.training.observers import set_instrument


def install() -> None:
    config = CheckProbeConfig.from_environment()
    # The script is run for a second time on one worker, and that must not even add lines to its logs.
    FileBackup(config.folder, config.training_marker.exists, protected="/" if config.workers == 1 else None).install()
    if config.cpu:
        process.record_stand_ins()
    process.seed_rank_0(config.seed)
    budget = Budget(config)
    weights = WeightTracker(budget)
    forwards = ForwardProbe(weights, budget)
    rng = RngTracer(lambda: forwards.depth > 0)
    steps = StepProbe(weights, forwards, budget, rng)
    calls = CollectiveProbe(steps, weights, forwards)
    for probe in (weights, forwards, steps, OptimizerProbe(steps, weights), calls, LoaderProbe(budget, rng, forwards)):
        probe.install()
    process.record_writes(config.folder, lambda: calls.count)
    process.record_rank(config, steps.finish)
    set_instrument(LibraryProbe(weights, steps, budget))
