"""Times a job's steps from inside its workers. The launcher calls `install` before the script starts."""

import atexit
import multiprocessing
import os
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import dataloader

from abreast._utils.patching import COLLECTIVES, Function, observe, patch
from abreast._utils.tracing import Phase, set_tracer
from abreast._utils.uncompiled import uncompiled
from abreast.data import LocalBatch
from abreast.launch.file_rollback import FileBackup
from abreast.plan import Size, SizeByStep, Tokens
from abreast.scale.recorder import TimelineRecorder
from abreast.scale.timeline import ScaleProbeConfig
from abreast.training.attached import Attached
from abreast.training.observers import Instrument, set_instrument
from abreast.training.options import Options

_RETIRED_AFTER = 20  # After this many updates by other optimizers, the first one no longer ends the steps.


def install() -> None:
    config = ScaleProbeConfig.from_environment()
    if multiprocessing.parent_process() is not None or not config.claim_rank():  # This is a child of a worker.
        FileBackup(config.folder, lambda: False).install()
        return
    recorder = TimelineRecorder(config)
    FileBackup(config.folder, lambda: bool(recorder.timeline.steps)).install()
    atexit.register(recorder.save)
    StockProbe(recorder).install()
    set_instrument(LibraryTimer(recorder, config.batch_factor))


class LibraryTimer(Instrument):
    """The probe for scripts on abreast's own API. Their runs neither read nor write a folder."""

    _attached: Attached

    def __init__(self, recorder: TimelineRecorder, batch_factor: float) -> None:
        self._recorder = recorder
        self._batch_factor = batch_factor
        self._is_alone = True

    def configure(self, options: Options) -> Options:
        self._recorder.info.is_stock = False
        self._recorder.info.is_sharded = options.shard_optimizer
        return replace(options, folder=replace(options.folder, path=None), trackers=(), progress=False)

    def on_run_start(self, attached: Attached, workers: int) -> None:
        self._attached = attached
        self._is_alone = workers == 1
        set_tracer(self._time)
        self._recorder.reset()

    def resize(self, size: Size | SizeByStep, micro: Size) -> tuple[Size | SizeByStep, Size]:
        self._recorder.note_parameters(self._attached.index().parameters.values())
        if self._batch_factor != 1:  # A worker's share is to stay what it was, in micro-batches too.
            if isinstance(size, int) and isinstance(micro, int):
                micro = min(size, micro)
            size = self._scaled(size)
        if not isinstance(micro, Tokens):
            self._recorder.info.micro = int(micro)
        return size, micro

    def _scaled(self, size: Any) -> Any:
        if callable(size):
            return lambda step: self._scaled(size(step))
        if isinstance(size, Tokens):
            return Tokens(round(size.count * self._batch_factor))
        return round(size * self._batch_factor)

    def on_step_start(self, step: int, local: LocalBatch) -> None:
        self._recorder.step.samples += sum(micro_batch.samples for micro_batch in local.micro_batches)
        if local.speeds is not None:
            self._recorder.step.slowdown = local.speeds.slowdowns[int(os.environ["RANK"])]

    def on_step_end(self) -> None:
        self._recorder.end_step()

    def _time(self, phase: Phase, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if phase != "collective" or not self._is_alone:
            function = self._recorder.timed(phase, function)
        return function(*args, **kwargs)


@uncompiled
class StockProbe:
    """The probe for scripts that know nothing of abreast.

    A step ends with the first optimizer's update, or with each backward pass if there is no optimizer.
    DDP sums in C++, so its time is what a backward pass takes after its last gradient.
    """

    def __init__(self, recorder: TimelineRecorder) -> None:
        self._recorder = recorder
        self._has_optimizer = self._has_loader = False
        self._main_optimizer: Callable[[], Optimizer | None] = lambda: None  # This optimizer's update ends a step.
        self._other_updates = 0
        self._update_starts: list[float] = []
        self._last_gradient = 0.0
        self._samples = 0  # The samples that were last loaded or given to a model count once a backward pass follows.
        self._work_types: set[type] = set()
        self._input_hook: Any = None

    def install(self) -> None:
        for name in (*COLLECTIVES, "send", "recv", "_broadcast_coalesced"):
            self._time(dist, name, "collective")
            observe(dist, name, after=self._on_work)
        self._time(dataloader.DataLoader, "__iter__", "data")
        self._time(dataloader._BaseDataLoaderIter, "__next__", "data")
        observe(dataloader._BaseDataLoaderIter, "__next__", after=self._on_batch)
        self._time(torch.autograd, "backward", "backward")
        observe(torch.autograd, "backward", after=self._after_backward)
        observe(DistributedDataParallel, "__init__", after=self._on_ddp)
        observe(Optimizer, "__init__", after=lambda *_, **__: setattr(self, "_has_optimizer", True))
        register_optimizer_step_pre_hook(self._before_update)
        register_optimizer_step_post_hook(self._after_update)

    def _time(self, owner: Any, name: str, kind: str) -> None:
        patch(owner, name, partial(self._recorder.timed, kind))

    def _on_work(self, work: object, /, *_: Any, **__: Any) -> None:
        if isinstance(work, dist.Work) and type(work) not in self._work_types:
            self._work_types.add(type(work))
            self._time(type(work), "wait", "collective")

    def _on_ddp(self, _result: None, model: DistributedDataParallel, /, *_: Any, **__: Any) -> None:
        self._recorder.note_parameters(model.parameters())
        for parameter in model.parameters():
            if parameter.requires_grad and model.process_group.size() > 1:
                parameter.register_post_accumulate_grad_hook(self._on_gradient)

    def _on_gradient(self, _: torch.Tensor) -> None:
        self._last_gradient = self._recorder.now()

    def _on_batch(self, batch: object, _iterator: object) -> None:
        self._samples = _length(batch)
        self._has_loader |= bool(self._samples)

    def _on_inputs(self, _: object, inputs: tuple[Any, ...]) -> None:
        """Any global hook slows every module's call, so this one removes itself at once."""
        if not torch.compiler.is_compiling() and torch.is_grad_enabled() and _length(inputs):
            self._samples = _length(inputs)
            self._input_hook.remove()
            self._input_hook = None

    def _after_backward(self, *_: Any, **__: Any) -> None:
        is_nested = torch._C._current_graph_task_id() >= 0
        if is_nested or not self._recorder.info.is_stock:
            return
        if self._last_gradient:
            self._recorder.add_span("collective", self._last_gradient)
        self._recorder.step.samples += self._samples
        self._samples, self._last_gradient = 0, 0.0
        if not self._has_loader and self._input_hook is None:
            self._input_hook = register_module_forward_pre_hook(self._on_inputs)
        if not self._has_optimizer:
            self._recorder.end_step()

    def _before_update(self, *_: Any) -> None:
        self._update_starts.append(self._recorder.now())

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        began = self._update_starts.pop()
        if self._update_starts:  # One optimizer may step another.
            return
        self._recorder.add_span("optimizer", began)
        self._other_updates += 1
        if self._recorder.info.is_stock and (self._main_optimizer() is None or self._other_updates > _RETIRED_AFTER):
            self._main_optimizer = weakref.ref(optimizer)
            self._recorder.note_parameters(p for group in optimizer.param_groups for p in group["params"])
        if optimizer is self._main_optimizer():
            self._other_updates = 0
            self._recorder.end_step()


def _length(batch: object) -> int:
    """Return the first dimension of the first tensor in a batch, or 0."""
    if isinstance(batch, torch.Tensor):
        return len(batch) if batch.dim() else 1
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    return next(filter(None, map(_length, batch)), 0) if isinstance(batch, list | tuple) else 0
