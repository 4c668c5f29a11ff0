"""One global batch, as the script sees it."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch

from abreast.accelerator import CPU
from abreast.data import LocalBatch
from abreast.engine import GradientPass, JointLoss
from abreast.errors import UsageError
from abreast.introspection import CodePosition, is_last_call
from abreast.training.guard import StepGuard


@dataclass
class Step:
    """How far this worker has come with one global batch. The loop writes it, and `Batch` reads it."""

    number: int
    local: LocalBatch
    seed: int
    last_seed: int
    """What the generators were last seeded with, outside of a micro-batch."""
    own_checksum: int = 0
    """That of this worker's micro-batches, for the step's digest."""
    data_checksum: int = 0
    """That of the global batch. It is known after the first pass."""
    is_committed: bool = False
    passes: int = 0
    gradients: GradientPass | None = None
    """The pass that is under way."""
    means: dict[str, float] = field(default_factory=dict)


class Batch:
    """Iterate over it for this worker's micro-batches. When that loop ends, `.grad` is the global mean.

    It can be iterated again, for a second model or optimizer: the same samples, new random draws.
    """

    step: int
    """How many batches were complete before this one."""
    epoch: int
    """Counted from 0 in each call of `run.batches`."""
    ends_epoch: bool

    def __init__(self, step: Step, run_pass: Callable[..., Iterator[Any]], guard: StepGuard) -> None:
        self.step = step.number
        self.epoch = step.local.start.epoch
        self.ends_epoch = step.local.ends_epoch
        self._step = step
        self._run_pass = run_pass
        self._guard = guard
        # Above this frame is the generator, and above that the script.
        self._loop = CodePosition.of_loop(sys._getframe(2))

    def __iter__(self) -> Iterator[Any]:
        return self._run_pass(self._step)

    @property
    def means(self) -> dict[str, float]:
        """The loss and all that was given to `add`, each as a weighted mean over the global batch."""
        if self._step.gradients is not None or not self._step.passes:
            raise UsageError(
                "batch.means is known only once `for ... in batch` or batch.joint_backward has ended. Read it then."
            )
        return self._step.means

    @property
    def indices(self) -> torch.Tensor:
        """The current micro-batch's indices in a map-style data set, on the CPU. In a joint loss, the whole batch's."""
        indices = self._current_pass("batch.indices").micro_batch.indices
        if indices is None:
            raise UsageError("The samples of a stream have no indices. Let the stream yield an id with each sample.")
        return torch.tensor(indices, device=CPU)

    def backward(
        self, loss: torch.Tensor, weight: float | torch.Tensor | None = None, *, retain_graph: bool = False
    ) -> None:
        """Back-propagate `loss`, a mean over `weight` items: by default, the micro-batch's samples.

        A weight of 0 contributes nothing, even if the loss is NaN. If a micro-batch has several
        calls, losses without a weight add up, as in plain PyTorch; with weights, each brings its own items.
        """
        gradients = self._current_pass("batch.backward")
        is_last = gradients.saves_memory and is_last_call(self, self._loop, sys._getframe(1))
        gradients.backward(loss, weight, retain_graph, is_last)
        self._guard.note_unattached_leaves(loss)

    def joint_backward(
        self, encode: Callable[[Any], torch.Tensor | Sequence[torch.Tensor]], loss: Callable[..., torch.Tensor]
    ) -> torch.Tensor:
        """In place of `for ... in batch`, for a loss over the whole batch. It adds that loss's gradient to `.grad`.

        Args:
            encode: Takes a micro-batch, and returns a tensor or a tuple of them, each with a row for each sample.
                It may be called twice for a micro-batch, and then draws the same random numbers.
            loss: Takes those tensors with the rows of the whole batch, in its order, and returns one number.

        Returns:
            The loss, detached. `means["loss"]` has it as a number.
        """
        for name, function in (("encode", encode), ("loss", loss)):
            if not callable(function):
                raise UsageError(
                    f"{name} is a {type(function).__name__}, but batch.joint_backward takes two functions: "
                    "encode(micro_batch), and loss(*rows) for what encode has returned."
                )
        self._guard.require_all_workers("batch.joint_backward")
        (result,) = self._run_pass(self._step, JointLoss(encode, loss, self._guard.note_unattached_leaves))
        return cast(torch.Tensor, result)

    def add(self, weight: float | torch.Tensor | None = None, **values: float | torch.Tensor) -> None:
        """Add to `means`. Each value is a mean over `weight` items: by default, the micro-batch's samples."""
        self._current_pass("batch.add").add_metrics(weight, values)

    def _current_pass(self, call: str) -> GradientPass:
        if self._step.gradients is None:
            raise UsageError(f"{call} belongs to one micro-batch. Use it inside `for ... in batch`.")
        return self._step.gradients
