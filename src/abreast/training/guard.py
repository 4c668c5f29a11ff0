"""Stops a script that breaks the rules of the training loop, before it can train wrongly."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from abreast._utils import callsite
from abreast._utils.optimizers import Arguments, parameters_of
from abreast.engine import Outcome
from abreast.errors import Notices, UsageError
from abreast.training.attached import Attached, is_checkup
from abreast.training.skipping import UpdateSkipper

MOST_NOT_FINITE = 100
_LEFT_EARLY = (
    "The loop `for ... in batch` was left before its end, by `break` or an exception, so the gradient was never "
    "added up across workers. Skip a micro-batch with `continue`, or leave the outer loop as well."
)
_STEP_IN_PASS = (
    "optimizer.step() was called inside {}, where the gradient is not yet complete. Call it once, afterwards."
)


class StepGuard:
    """Knows where in a step the script is. Its hook is global, since an optimizer does not have to be attached."""

    def __init__(self, attached: Attached, notices: Notices, *, is_scaled: bool) -> None:
        self._attached = attached
        self._notices = notices
        self._is_scaled = is_scaled
        self._open_batches = 0
        self._is_in_pass = self._left_early = self._is_closed = False
        self._step = 0
        self._place = ""
        self._not_finite_in_a_row = 0
        self._unattached_leaves: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()
        self._stepped: WeakSet[Optimizer] = WeakSet()
        self._with_unattached_parameters: WeakSet[Optimizer] = WeakSet()
        self._evaluation: str | None = None
        self._skipper = UpdateSkipper(lambda: self._not_finite_in_a_row > 0)
        self._hook = register_optimizer_step_pre_hook(self._before_optimizer_step)

    def close(self) -> None:
        self._is_closed = True
        self._hook.remove()
        self._skipper.close()

    @property
    def is_in_batch(self) -> bool:
        return self._open_batches > 0

    @property
    def is_in_pass(self) -> bool:
        return self._is_in_pass

    @property
    def is_between_passes(self) -> bool:
        return not (self._is_in_pass or self._left_early or self._is_closed)

    def live_optimizers(self) -> list[Optimizer]:
        """Those that have taken a step. One that was replaced is left out, as it may not have been collected yet."""
        return [optimizer for optimizer in self._stepped if not self._attached.was_replaced(optimizer)]

    def enter_batch(self) -> None:
        self._open_batches += 1
        self._left_early = False

    def exit_batch(self) -> None:
        self._open_batches -= 1

    def enter_pass(self, step: int, place: str) -> None:
        self._step = step
        self._place = place
        self._is_in_pass = True
        self._left_early = False

    def exit_pass(self, step: int, outcome: Outcome | None) -> None:
        """A pass that was left early has no outcome."""
        self._is_in_pass = False
        self._left_early = outcome is None
        if outcome is not None and outcome.is_finite:
            self._not_finite_in_a_row = 0
        elif outcome is not None:
            self._count_not_finite(step)

    @contextmanager
    def evaluating(self, place: str) -> Iterator[None]:
        outer, self._evaluation = self._evaluation, place
        try:
            yield
        finally:
            self._evaluation = outer

    def require_open(self, call: str) -> None:
        if self._is_closed:
            raise UsageError(f"{call} was called after the run had ended. Move it into `with abreast.start(...)`.")

    def require_all_workers(self, call: str) -> None:
        """`call` involves all workers, so it cannot stand where they go separate ways."""
        self.require_open(call)
        if self._is_in_pass:
            raise UsageError(
                f"{call} was called inside {self._place}, which each worker runs a different number of times. "
                "Move it out of there."
            )
        if self._evaluation is not None:
            self._notices.once(
                f"{call} in evaluation",
                f"{callsite.here()} calls {call} inside {self._evaluation}, which each worker runs for other samples, "
                "so the result depends on the number of workers. Move it out of that function.",
            )

    def require_complete_pass(self) -> None:
        if self._left_early or self._is_in_pass:
            raise UsageError(_LEFT_EARLY)

    def note_unattached_leaves(self, loss: torch.Tensor) -> None:
        """A loss may depend on tensors that are not attached, as long as no optimizer steps them.

        This walks the whole graph, so it is done rarely unless some optimizer is known to hold such a tensor.
        """
        if self._with_unattached_parameters or is_checkup(self._step):
            attached = self._attached_ids()
            self._unattached_leaves.update((id(leaf), leaf) for leaf in _leaves(loss) if id(leaf) not in attached)

    def _count_not_finite(self, step: int) -> None:
        self._not_finite_in_a_row += 1
        if not self._is_scaled:  # A scaled loss is meant to overflow now and then.
            self._notices.once(
                "not finite",
                f"the gradient of step {step} is not finite; optimizers skip such updates. The history counts it as "
                f"step {step + 1}, so `abreast replay RUN --step {step + 1}` finds the sample and the layer",
            )
        if self._not_finite_in_a_row >= MOST_NOT_FINITE:
            self._left_early = True  # This error must not be taken for a `break`, at which the state is saved.
            raise UsageError(
                f"The gradient has not been finite {MOST_NOT_FINITE} times in a row, up to step {step}, so nothing "
                "is being learnt. Lower the learning rate, and look for NaN in the data and the loss."
            )

    def _before_optimizer_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        self._check_optimizer(optimizer)
        # An optimizer that steps inside a pass is the script's own affair, as in a search for adversarial inputs.
        return None if self._is_in_pass else self._skipper.before_step(optimizer, args, kwargs)

    def _check_optimizer(self, optimizer: Optimizer) -> None:
        is_known = optimizer in self._stepped
        is_incomplete = self._is_in_pass or self._left_early
        if is_known and not (is_incomplete or self._unattached_leaves):
            return
        parameters = parameters_of(optimizer)
        if is_incomplete:
            if not self._attached_ids().isdisjoint(map(id, parameters)):
                raise UsageError(_LEFT_EARLY if self._left_early else _STEP_IN_PASS.format(self._place))
            return
        if not is_known:
            self._stepped.add(optimizer)
            if not self._attached_ids().issuperset(map(id, parameters)):
                self._with_unattached_parameters.add(optimizer)
        for parameter in parameters:
            was_in_loss = self._unattached_leaves.pop(id(parameter), None) is not None
            if was_in_loss and id(parameter) not in self._attached_ids():
                raise UsageError(
                    f"This {type(optimizer).__name__} updates a parameter of shape {tuple(parameter.shape)} that is "
                    "not attached, so its gradient is this worker's alone. Pass it, or its module, to run.attach."
                )

    def _attached_ids(self) -> set[int]:
        return set(map(id, self._attached.index().parameters.values()))


def _leaves(loss: torch.Tensor) -> Iterator[torch.Tensor]:
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(following for following, _ in node.next_functions)
            if isinstance(leaf := getattr(node, "variable", None), torch.Tensor):
                yield leaf
