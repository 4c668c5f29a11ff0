"""`start`: joins the workers, builds a run's components, and closes them in order."""

import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from abreast._utils.allocator import keep_freed_memory
from abreast.accelerator import choose_device, deterministic_kernels, reseed, static_compilation, thread_count
from abreast.checkpoint.opening import FolderOptions, resume_choice
from abreast.checkpoint.policy import SavePolicy
from abreast.comm import connect, find_place
from abreast.errors import WorkerError
from abreast.plan import derive
from abreast.tracking.tracker import Tracker
from abreast.training import observers
from abreast.training.components import Components
from abreast.training.options import Options
from abreast.training.run import Run


@contextmanager
def start(
    folder: str | os.PathLike[str] | None = None,
    *,
    seed: int = 0,
    config: object = None,
    device: str | torch.device = "auto",
    threads: int = 1,
    precision: str = "float32",
    exact: bool = True,
    shard_optimizer: bool = False,
    compress: str | None = None,
    save_every: int | None = None,
    save_minutes: float | None = 10,
    keep: int = 3,
    maximize: str | None = None,
    minimize: str | None = None,
    resume: str = "auto",
    fork: str | os.PathLike[str] | None = None,
    name: str | None = None,
    comment: str = "",
    layer_stats: int | None = None,
    trackers: Sequence[Tracker | str] = (),
    transport: str = "auto",
    progress: bool = False,
) -> Iterator[Run]:
    """Join the other workers, if there are any, and seed all of them alike.

    Args:
        folder: Where checkpoints and records go. A run that is in it is resumed. With None, nothing is written.
        seed: All random state in the run derives from it.
        config: Settings to record: a dict, a dataclass or an argparse namespace.
        device: "auto" takes a CUDA GPU for each worker if there are any, and else the CPU.
        threads: torch's threads in each worker. Their number changes the bits of some operations.
        precision: "bfloat16" or "float16" runs micro-batches and evaluation under autocast; the second scales the loss.
        exact: False gives up the fixed order of additions, and needs only one gradient buffer.
        shard_optimizer: Each worker keeps and updates only its slice of every attached optimizer's state.
        compress: With exact=False, sends less over a network: "bfloat16", "powersgd", or with a rank, "powersgd-8".
        save_every: Steps between checkpoints. There is also one at the end, and on SIGTERM, SIGUSR1 or Ctrl-C.
        save_minutes: The longest time between checkpoints.
        keep: How many of the latest checkpoints are kept.
        maximize: A logged metric. The checkpoint of its highest value is kept too.
        minimize: The same, for the lowest.
        resume: "adapt" goes on with the script's optimizer and scheduler settings, `size` and `micro`. "force"
            resumes although the seed, model or data have changed. "never" moves the folder's run aside.
        fork: Another run's folder, or one of its checkpoints. This run begins there, as "adapt" would go on.
        name: For lists and reports. By default, the folder's.
        comment: Any text, for lists and reports.
        layer_stats: Steps between records of each layer's parameter, gradient and activation statistics.
        trackers: Where else logged values go: "wandb", "mlflow", or instances of your own subclasses of `Tracker`.
        transport: "auto", "shm", "gloo" or "nccl".
        progress: Show progress and logged values on standard output.
    """
    options = Options(
        folder=FolderOptions(folder, name and str(name), str(comment), config, resume_choice(resume), fork),
        saving=SavePolicy(save_every, save_minutes, keep, maximize, minimize),
        seed=seed,
        device=device,
        threads=threads,
        precision=precision,
        exact=exact,
        shard_optimizer=bool(shard_optimizer),
        compress=compress,
        layer_stats=layer_stats,
        trackers=trackers,
        transport=transport,
        progress=progress,
    )
    options = observers.instrument.configure(options)
    place = find_place()
    chosen = choose_device(options.device, place.local_rank)
    if chosen.type == "cpu":
        keep_freed_memory()
    connected = connect(place, options.transport, chosen)

    # The others hear of a failure only once the files are closed, since their exit ends the job.
    with ExitStack() as cleanup:
        with ExitStack() as files, ExitStack() as kernels:
            parts = Components(options, connected, chosen, cleanup, files)
            kernels.enter_context(thread_count(options.threads))
            if options.exact:
                kernels.enter_context(static_compilation())
                kernels.enter_context(deterministic_kernels(chosen))
            reseed(derive(options.seed, "start"), chosen)
            # The plain seed, so that a model starts with the weights that it has in a plain script.
            torch.manual_seed(options.seed)
            try:
                yield Run(parts)
            except (WorkerError, SystemExit) as error:
                # Outside of a loop, it is the launcher's SIGTERM that tells of another worker's death.
                if isinstance(error, WorkerError) or (error.code == 128 + signal.SIGTERM and parts.signals.failure()):
                    parts.signals.defer_until_closed()
                    parts.rescuer.save()
                raise
            except Exception as error:
                parts.resumer.explain(error)
                raise
            _finish(parts)
        if parts.checkpointer.has_folder:
            parts.comm.all_gather("the end of the run")  # From here on, every worker can read the files.
    parts.signals.stop_if_requested()


def _finish(parts: Components) -> None:
    parts.attached.check_drift("at the end of the run")
    parts.sharding.release_all()
    parts.digester.flush()
    parts.observers.on_run_end(parts.state.step)
    parts.signals.defer_until_closed()
    parts.resumer.finish()
    if saved := parts.checkpointer.finish():
        parts.logger.write_summary(parts.attached.weights_sha256(), saved)
