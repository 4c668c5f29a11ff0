"""A training run: `start`, and the `Run` that it gives."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any, TypeVar

import torch

from abreast import evaluation, metrics
from abreast.batch import Batch
from abreast.context import Context
from abreast.data import Feed
from abreast.data.sources import Collate
from abreast.device import PRECISIONS, choose_device, preserved_randomness, reseed, thread_count
from abreast.errors import UsageError, require_integer
from abreast.guard import LEFT_EARLY
from abreast.seeds import derive
from abreast.tracking import Folder, Progress
from abreast.transport import connect, find_place

T = TypeVar("T")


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
    save_every: int | None = None,
    transport: str = "auto",
    progress: bool = False,
) -> Iterator["Run"]:
    """Join the other workers, if there are any, and seed all of them alike.

    Args:
        folder: Where the history and the summary go. With None, nothing is written.
        seed: All random state in the run derives from it.
        config: Settings to record in the summary: a dict, a dataclass or an argparse namespace.
        device: "auto" takes a CUDA GPU for each worker if there are any, and else the CPU.
        threads: torch's threads in each worker. Their number changes the bits of some operations.
        precision: "bfloat16" runs micro-batches and evaluation under autocast.
        exact: False gives up the fixed order of additions, and needs only one gradient buffer.
        save_every: Steps between checkpoints. This version writes none, and says so.
        transport: "auto", "shm", "gloo" or "nccl".
        progress: Show progress and logged values on standard output.
    """
    seed = require_integer("seed", seed, 0, "what all random state derives from")
    threads = require_integer("threads", threads, 1, "the number of threads in each worker")
    if seed >> 64:
        raise UsageError(f"seed is {seed}, but torch's seeds have 64 bits. Pass a number below 2**64.")
    if precision not in PRECISIONS:
        raise UsageError(f"There is no precision {precision!r}. Choose one of {', '.join(PRECISIONS)}.")
    place = find_place()
    chosen = choose_device(device, place.local_rank)
    context = Context(connect(place, transport, chosen), chosen, seed, precision, exact)
    settings = {"seed": seed, "threads": threads, "precision": precision, "exact": exact, "device": chosen.type}

    with ExitStack() as cleanup:
        cleanup.push(lambda _kind, error, _traceback: context.close(error))
        cleanup.enter_context(thread_count(threads))
        context.transport.require_same(
            "abreast.start", settings, "Pass the same arguments on every worker. abreast varies the seed by itself."
        )
        leads = place.rank == 0
        written = cleanup.enter_context(closing(Folder(folder))) if leads and folder is not None else None
        shown = cleanup.enter_context(closing(Progress())) if leads and progress else None
        if save_every is not None:
            context.notices.once("save_every", "save_every has no effect: this version writes no checkpoints")
        reseed(derive(seed, "start"), chosen)
        # The plain seed, so that a model starts with the weights that it has in a plain script.
        torch.manual_seed(seed)

        began = time.monotonic()
        run = Run(context, written, shown)
        yield run
        context.attached.look_for_drift("at the end of the run")
        if written is not None:
            extras = {"seconds": time.monotonic() - began, "torch": torch.__version__, "config": config}
            written.write_summary(run._summary() | settings | extras)


class Run:
    """Made by `start`. Every worker calls its methods in the same order; only `log` is free of that."""

    def __init__(self, context: Context, folder: Folder | None, progress: Progress | None) -> None:
        self._context = context
        self._folder = folder
        self._progress = progress
        self._metrics: dict[str, float | str] = {}
        self._loops = 0
        self._batching: dict[str, int] = {}

    @property
    def rank(self) -> int:
        return self._context.transport.rank

    @property
    def workers(self) -> int:
        return self._context.transport.workers

    @property
    def device(self) -> torch.device:
        return self._context.device

    @property
    def step(self) -> int:
        """How many global batches are complete. One counts from the end of the first loop over it."""
        return self._context.step

    def attach(self, **objects: Any) -> None:
        """Register modules, tensors, optimizers, schedulers or anything with a `state_dict`.

        All workers take rank 0's values. The gradients of all attached parameters are averaged.
        """
        context = self._context
        context.require_together("run.attach")
        context.attached.add(objects)
        context.slots.note_trainable(context.attached.contents().parameters)

    def batches(
        self,
        data: Any,
        *,
        size: int,
        micro: int,
        epochs: int | None = None,
        steps: int | None = None,
        shuffle: bool = True,
        collate: Collate | None = None,
        loaders: int = 0,
    ) -> Iterator[Batch]:
        """One `Batch` for each update. Nothing is padded or dropped, so an epoch's last can be smaller.

        Args:
            data: A map-style or iterable data set.
            size: Samples in a global batch, over all workers.
            micro: Samples in one forward pass. Up to `size / micro` workers have work.
            epochs: Passes over the data. With neither this nor `steps`, one.
            steps: Batches in this call. With `epochs` too, whichever ends first.
            shuffle: A new order in each epoch. An iterable data set always keeps its own.
            collate: Makes a micro-batch from a list of samples.
            loaders: Processes that load ahead for each worker. They do not change results.
        """
        seed = derive(self._context.seed, "batches", self._loops)
        options = {"loaders": loaders, "shuffle": shuffle, "epochs": epochs, "steps": steps}
        feed = self._feed("run.batches", data, collate, size, micro, seed, **options)
        self._loops += 1
        self._batching = {"size": feed.size, "micro": feed.micro}
        return self._batches(feed)

    def _batches(self, feed: Feed) -> Iterator[Batch]:
        context, progress = self._context, self._progress
        with ExitStack() as cleanup:
            if progress is not None:
                progress.begin(feed.total_steps)
                cleanup.callback(progress.close)
            for number, portion in enumerate(cleanup.enter_context(context.open_stream(feed))):
                context.require_together("run.batches")
                if context.step and context.at_checkup:
                    context.attached.look_for_drift(f"before step {context.step}")
                if progress is not None:
                    progress.advance(portion.epoch, portion.global_samples, ends_epoch=portion.ends_epoch)
                seed = derive(feed.seed, "step", number)
                reseed(seed, context.device)
                batch = Batch(context, portion, seed)
                context.guard.left_early = False
                yield batch
                if context.guard.left_early or context.guard.inside_loop:
                    raise UsageError(LEFT_EARLY)
                context.step += not batch._passes
        context.require_together("run.batches")
        # Loading has drawn on this worker's generators, or on a loader's.
        reseed(derive(feed.seed, "end"), context.device)

    def evaluate(
        self,
        data: Any,
        score: Callable[[Any], Mapping[str, torch.Tensor]],
        *,
        micro: int,
        collate: Collate | None = None,
        loaders: int = 0,
    ) -> dict[str, float]:
        """The mean of each tensor that `score(micro_batch)` names, over all its elements in all of `data`.

        Attached modules are in eval mode, without gradients. Modes and random state are restored.
        """
        return evaluation.evaluate(self._context, self._sweep("run.evaluate", data, collate, micro, loaders), score)

    def predict(
        self, data: Any, fn: Callable[[Any], Any], *, micro: int, collate: Collate | None = None, loaders: int = 0
    ) -> Any:
        """All outputs of `fn(micro_batch)` in the order of `data`, on the CPU of every worker.

        Tensors, arrays and lists are concatenated; tuples and dicts of them keep their form.
        """
        return evaluation.predict(self._context, self._sweep("run.predict", data, collate, micro, loaders), fn)

    def once(self, fn: Callable[[], T]) -> T:
        """Call `fn` on rank 0 while the others wait, and give all its result, which must be picklable."""
        context = self._context
        context.require_together("run.once")
        context.transport.exchange("run.once")
        with preserved_randomness(context.device):
            result = fn() if self.rank == 0 else None
        first: T = context.transport.exchange_objects("the end of run.once", result)[0]
        return first

    def gather(self, value: T) -> list[T]:
        """Every worker's `value`, by rank. It must be picklable."""
        self._context.require_together("run.gather")
        return self._context.transport.exchange_objects("run.gather", value)

    def log(self, **values: float | str | torch.Tensor) -> None:
        """Record rank 0's numbers or text at this step. It never waits for another worker."""
        if self._context.closed:
            self._context.require_together("run.log")
        plain = {
            name: value if isinstance(value, int | str) else metrics.as_number(name, value)
            for name, value in values.items()
        }
        self._metrics.update(plain)
        if self._folder is not None:
            self._folder.append(self.step, plain)
        if self._progress is not None:
            self._progress.show(plain)

    def _sweep(self, call: str, data: Any, collate: Collate | None, micro: int, loaders: int) -> Feed:
        micro = require_integer("micro", micro, 1, "the number of samples in a micro-batch")
        seed = derive(self._context.seed, "evaluation", self.step)
        return self._feed(call, data, collate, micro * self.workers, micro, seed, loaders=loaders)

    def _feed(
        self, call: str, data: Any, collate: Collate | None, size: int, micro: int, seed: int, **options: Any
    ) -> Feed:
        self._context.require_together(call)
        feed = Feed(
            data=data,
            collate=collate,
            size=size,
            micro=micro,
            seed=seed,
            rank=self.rank,
            workers=self.workers,
            notices=self._context.notices,
            **options,
        )
        facts = {
            "the length of the data set": feed.source.length or "unknown",
            "the micro-batch size": feed.micro,
            "the batch size": feed.size,
            "the number of epochs": feed.epochs,
            "the number of steps": feed.steps,
            "shuffle": bool(feed.shuffle),
        }
        remedy = f"Give {call} the whole data set and the same arguments on every worker; abreast divides the work."
        self._context.transport.require_same(call, facts, remedy)
        return feed

    def _summary(self) -> dict[str, Any]:
        return {
            "steps": self.step,
            "workers": self.workers,
            "transport": self._context.transport.name,
            "weights_sha256": self._context.attached.weights_sha256(),
            "metrics": self._metrics,
            **self._batching,
        }
