"""Makes the digest of each step: its loss and the weights after it, and what went into it."""

import math
import zlib
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from abreast.data import LocalBatch
from abreast.engine import GradientPass
from abreast.rundir.digests import StepDigest
from abreast.tracking.checksums import WeightSampler, data_checksum, sample_checksum
from abreast.training.attached import Attached


class _Held(NamedTuple):
    step: int
    digest: StepDigest
    """It still lacks the checksum of the weights."""
    weights: bytes | torch.Tensor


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
        self._last_step = 0
        self._rates: list[float] = []
        self._hyperparameters: list[float] = []
        self._hook = register_optimizer_step_pre_hook(self._note_update) if receiver else None

    def close(self) -> None:
        self._receiver = None
        if self._hook is not None:
            self._hook.remove()

    def begin_step(self, local: LocalBatch) -> int:
        """Returns this worker's part of the data's checksum, before the script can change a micro-batch."""
        if not self._is_on:
            return 0
        self._rates, self._hyperparameters = [], []
        return data_checksum(local.micro_batches)

    def begin_pass(self, gradients: GradientPass) -> None:
        if self._held is not None and isinstance(self._held.weights, torch.Tensor):
            self._arriving = gradients.read_back(self._held.weights)

    def after_report(self) -> None:
        """The pass has waited for its device."""
        if self._held is not None and self._arriving is not None:
            self._held = self._held._replace(weights=self._arriving)
        self.flush()

    def end_step(self, step: int, loss: float, samples: int, data: int, *, may_have_failed: bool = False) -> None:
        """`step` counts this one too. If an error may have cut its update short, it is held until the run goes on."""
        if self._receiver is None or step == self._last_step:
            return
        self.flush()
        self._last_step = step
        rates, others = (zlib.crc32(array("d", numbers)) for numbers in (self._rates, self._hyperparameters))
        digest = StepDigest(loss, 0, samples, self._rates[0] if self._rates else math.nan, rates, others, data)
        weights = self._sampler.take(self._attached.index().tensors(persistent_only=True).values())
        self._held = _Held(step, digest, weights)
        if not may_have_failed and (self._is_prompt or isinstance(weights, bytes)):
            self.flush()

    def flush(self) -> None:
        """Pass on the digest that is held, even if that means waiting for the device."""
        held, self._held, self._arriving = self._held, None, None
        if held is not None and self._receiver is not None:
            self._receiver(held.step, held.digest._replace(weights=sample_checksum(held.weights)))

    def _note_update(self, optimizer: Optimizer, *_: Any) -> None:
        if not any(optimizer is thing for thing in self._attached.objects.values()):
            return
        for group in optimizer.param_groups:
            rate = group.get("lr")
            is_readable = isinstance(rate, int | float) or (isinstance(rate, torch.Tensor) and rate.is_cpu)
            self._rates.append(float(rate) if is_readable else math.nan)
            for name in sorted(optimizer.defaults.keys() - {"lr"}):
                values = value if isinstance(value := group.get(name), tuple | list) else (value,)
                self._hyperparameters += [one for one in values if type(one) in (int, float)]
