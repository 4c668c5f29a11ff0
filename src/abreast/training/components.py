"""The components of a run, wired together. None is replaced later, and each changes only its own state."""

from contextlib import ExitStack, closing

import torch

from abreast.accelerator import is_asynchronous, processor_of
from abreast.checkpoint.opening import on_rank_zero, open_run
from abreast.comm import Communicator, Transport
from abreast.data import Balancer, LoaderPool
from abreast.data.agreement import DataComparer
from abreast.engine import GradientEngine
from abreast.errors import Notices
from abreast.sharding import ShardingManager
from abreast.tracking.stopwatch import Stopwatch
from abreast.training import observers
from abreast.training.attached import Attached
from abreast.training.checkpointer import Checkpointer
from abreast.training.guard import StepGuard
from abreast.training.logger import RunLogger
from abreast.training.observers import Observers
from abreast.training.options import Options
from abreast.training.rescue import Rescuer
from abreast.training.resuming.history import ScriptHistory
from abreast.training.resuming.resumer import Resumer
from abreast.training.signals import SignalHandler
from abreast.training.state import TrainState


class Components:
    def __init__(
        self, options: Options, transport: Transport, device: torch.device, cleanup: ExitStack, files: ExitStack
    ) -> None:
        """What has to be closed goes on the two stacks. `files` has the run's folder, and is closed first."""
        self.options = options
        self.device = device
        self.comm = comm = transport.comm
        self.notices = notices = Notices(comm.rank)
        self.engine = GradientEngine(
            transport, device, notices, precision=options.precision, exact=options.exact, compress=options.compress
        )
        self.state = state = TrainState(self.engine.scaler)
        self.attached = attached = Attached(comm, device, notices)
        self.signals = signals = cleanup.enter_context(closing(SignalHandler(comm, state.loops)))
        self.data_comparer = DataComparer(comm, device, notices)
        cleanup.push(lambda _kind, error, _traceback: transport.close(error))
        # Loaders hold copies of Gloo's sockets, and the others learn that this worker has left only when all close.
        # They end before the transport, because NCCL waits there for the others to leave too.
        self.loaders = cleanup.enter_context(closing(LoaderPool(device)))
        self.sharding = sharding = ShardingManager(comm, device, enabled=options.shard_optimizer)
        cleanup.callback(sharding.close)
        is_scaled = options.precision == "float16"
        self.guard = guard = cleanup.enter_context(closing(StepGuard(attached, notices, is_scaled=is_scaled)))

        settings = _agree_on_settings(options, comm, device)
        on_rank_zero(comm, options.check_trackers)
        opened = open_run(options.folder, settings, comm, notices, files, is_sharded=options.shard_optimizer)
        if observers.instrument.replays:
            notices.mute("resume")  # It would speak of a fork.
            attempt = {"settings": settings, "config": opened.document["config"], "workers": comm.workers}
            observers.instrument.on_replay_start(comm.rank, attempt)
        self.is_resumable = opened.has_folder or opened.checkpoint is not None
        self.stopwatch = Stopwatch(comm.workers)
        # Without a fixed order of additions, another deal would give other bits.
        self.balancer = Balancer(opened.hosts, notices, may_deal=options.exact, is_memory_tight=is_asynchronous(device))
        self.logger = RunLogger(options, opened, transport, state, self.stopwatch, attached, device)
        self.digester = self.logger.digester
        files.push(lambda _kind, error, _traceback: self.logger.close(error))
        self.history = history = ScriptHistory(opened, state, attached, notices)
        self.checkpointer = Checkpointer(
            options.saving, opened, comm, notices, state, attached, history, sharding, guard, signals, self.logger
        )
        files.callback(self.checkpointer.close)
        files.callback(signals.defer_until_closed)
        self.rescuer = rescuer = Rescuer(
            options.saving, opened, comm, notices, state, attached, history, sharding, self.checkpointer, self.logger
        )
        cleanup.callback(rescuer.close)
        if opened.has_folder:
            signals.install(lambda: guard.is_in_pass, lambda: rescuer.is_at_boundary)
        self.resumer = Resumer(opened, settings, comm, device, notices, state, attached, history, self.checkpointer)
        self.observers = Observers(self.logger, observers.instrument)
        observers.instrument.on_run_start(attached, comm.workers)


def _agree_on_settings(options: Options, comm: Communicator, device: torch.device) -> dict[str, object]:
    """Returns what the bits depend on, as run.json has it."""
    settings = {name: getattr(options, name) for name in ("seed", "threads", "precision", "exact")}
    settings["device"] = device.type
    more = {name: getattr(options, name) for name in ("layer_stats", "shard_optimizer", "compress")}
    remedy = "Pass the same arguments on every worker. abreast varies the seed by itself."
    comm.require_same("abreast.start", settings | more, remedy)
    return settings | {"torch": str(torch.__version__), "processor": processor_of(device)}
