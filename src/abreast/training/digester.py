"""Makes the digest of each step: its loss and the weights after it, and what went into it."""

import marshal
import math
from collections.abc import Callable
from typing import Any, NamedTuple
from zlib import crc32

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from abreast._utils.model_index import ModelIndex
from abreast._utils.tensors import host_bytes
from abreast.data import LocalBatch
from abreast.engine import GradientPass
from abreast.rundir.digests import StepDigest
from abreast.tracking.checksums import WeightSampler, data_checksum
from abreast.training.attached import Attached

_HYPERPARAMETERS = ("weight_decay", "momentum", "eps", "betas")


class _Held(NamedTuple):
    step: int
    digest: StepDigest
    """It still lacks the checksum of the weights."""
    weights: int | torch.Tensor


class Digester:
    """All workers add to the checksum of the data. Only one that has a `receiver` makes digests.

    On a GPU, the weights' bytes come to the host with the next pass's losses, so a digest is one step late.
    """

    def __init__(
        self,
        attached: Attached,
        device: torch.device,
        receiver: Callable[[int, StepDigest], None] | None,
        *,
        is_on: bool,
        is_prompt: bool,
    ) -> None:
        """With `is_prompt`, it waits for the device at the end of each step."""
        self._attached = attached
        self._receiver = receiver
        self._is_on = is_on
        self._is_prompt = is_prompt
        self._sampler = WeightSampler(device)
        self._held: _Held | None = None
        self._arriving: torch.Tensor | None = None
        self._model: ModelIndex | None = None
        self._last_step = 0
        self._rates: list[float] = []
        self._hyperparameters: list[Any] = []
        self._hook = register_optimizer_step_pre_hook(self._note_update) if receiver else None

    def close(self) -> None:
        self._receiver = None
        if self._hook is not None:
            self._hook.remove()

    def begin_step(self, local: LocalBatch) -> int:
        """Returns this worker's part of the data's checksum, before the script can change a micro-batch."""
        if not self._is_on:
            return 0
        self._rates, self._hyperparameters, self._model = [], [], None
        return data_checksum(local.micro_batches)

    def begin_pass(self, gradients: GradientPass) -> None:
        self._model = gradients.model
        if self._held is not None:
            self.before_wait(gradients.read_back)

    def before_wait(self, copy_to_host: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """The caller is going to wait for the device anyway, and will then call `after_wait`."""
        if self._held is not None and isinstance(self._held.weights, torch.Tensor):
            self._arriving = copy_to_host(self._held.weights)

    def after_wait(self) -> None:
        if self._held is not None:
            self._held = self._held if self._arriving is None else self._held._replace(weights=self._arriving)
            self.flush()

    def end_step(self, step: int, loss: float, samples: int, data: int, *, may_have_failed: bool = False) -> None:
        """`step` counts this one too. If an error may have cut its update short, it is held until the run goes on."""
        if self._receiver is None or step == self._last_step:
            return
        if self._held is not None:
            self.flush()
        self._last_step = step
        # The last pass's index will do, unless a buffer may have been replaced since.
        model = self._attached.index() if self._model is None or self._model.buffers else self._model
        rates, weights = self._rates, self._sampler.take(model)
        inputs = samples, rates[0] if rates else math.nan, _checksum(rates), _checksum(self._hyperparameters), data
        if isinstance(weights, int) and not may_have_failed:
            self._receiver(step, StepDigest(loss, weights, *inputs))
            return
        self._held = _Held(step, StepDigest(loss, 0, *inputs), weights)
        if self._is_prompt and not may_have_failed:
            self.flush()

    def flush(self) -> None:
        """Pass on the digest that is held, even if that means waiting for the device."""
        held, self._held, self._arriving = self._held, None, None
        if held is not None and self._receiver is not None:
            weights = held.weights if isinstance(held.weights, int) else crc32(host_bytes(held.weights).data)
            self._receiver(held.step, held.digest._replace(weights=weights))

    def _note_update(self, optimizer: Optimizer, *_: Any) -> None:
        if id(optimizer) not in map(id, self._attached.objects.values()):
            return
        for group in optimizer.param_groups:
            rate: Any = group.get("lr")
            if type(rate) is not float:  # Reading a tensor on a device would make the host wait.
                is_readable = isinstance(rate, float | int) or (isinstance(rate, torch.Tensor) and rate.is_cpu)
                rate = float(rate) if is_readable else math.nan
            self._rates.append(rate)
            self._hyperparameters += map(group.get, _HYPERPARAMETERS)


def _checksum(values: list[Any]) -> int:
    """Version 2 of marshal is the quickest way to bytes that depend on nothing but the values."""
    try:
        return crc32(marshal.dumps(values, 2))
    except ValueError:  # One is a tensor, say.
        return 0
