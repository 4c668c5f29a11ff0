"""The training step: load, accumulate, exchange, reduce, commit, notify.

The script's two loops drive it. `Loop.batches` is the outer one, and `Loop.run_pass` the inner one.
"""

import math
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from abreast.accelerator import reseed
from abreast.data import BatchSource, LocalBatch, LocalBatches
from abreast.data.sharded.shard import ShardError
from abreast.engine import GradientPass, JointLoss, JointPass
from abreast.errors import WorkerError
from abreast.plan import MicroBatch, Position, derive
from abreast.training.batch import Batch, Step
from abreast.training.components import Components
from abreast.training.exchange import StepReport, StepSummary, summarize


class Loop:
    """One call of `run.batches`."""

    def __init__(self, parts: Components, source: BatchSource, fingerprint: str | None) -> None:
        self._parts = parts
        self._source = source
        self._schedule = source.schedule
        self._state = parts.resumer.begin_loop(source, fingerprint, nested=parts.guard.is_in_batch)

    def batches(self) -> Generator[Batch, None, None]:
        """`for batch in run.batches(...)`."""
        parts, state = self._parts, self._state
        if parts.resumer.was_finished(state):
            yield from self._skip()
            return
        step = None
        parts.resumer.before_loading(self._source)
        with self._running(), parts.loaders.open(self._source, state.position, parts.balancer.speeds) as local_batches:
            run_pass = partial(self.run_pass, local_batches)
            for local in parts.stopwatch.time_loading(self._saving_if_loading_fails(local_batches)):  # Load.
                parts.guard.require_all_workers("run.batches")
                parts.resumer.before_batch(state, self._source, local)
                if step is not None:
                    parts.rescuer.note_boundary(state, local)
                    parts.signals.raise_if_failed()
                    parts.checkpointer.between_steps(state, local, signals_exchanged=step.passes > 0)
                step = self._begin_step(local)
                try:
                    parts.signals.is_interruptible = True
                    yield Batch(step, run_pass, parts.guard)  # The script runs its passes and its update.
                except GeneratorExit:
                    self._leave(step)
                    raise
                finally:
                    parts.signals.is_interruptible = False
                    parts.guard.exit_batch()
                parts.guard.require_complete_pass()
                self._commit(step, tokens=0)  # A batch that the script has not looped over counts too.
                self._end_step(step)
            parts.guard.require_all_workers("run.batches")
            self._end(has_trained=step is not None)
        reseed(self._schedule.end_seed(), parts.device)  # Loading has drawn on this worker's generators.

    def run_pass(self, local_batches: LocalBatches, step: Step, joint: JointLoss | None = None) -> Iterator[Any]:
        """`for micro_batch in batch`. With a joint loss, the engine runs them, and only that loss is yielded."""
        parts, local = self._parts, step.local
        parts.guard.require_all_workers("Another loop over a batch")
        parts.rescuer.note_pass()
        model, count = parts.attached.index(), local.global_micro_batches
        gradients = step.gradients = parts.engine.begin_pass(
            model,
            micro_batches=count,
            samples=local.global_samples,
            seed=step.seed,
            number=step.passes,
            hands=local.hands,
            kind=JointPass if joint else GradientPass,
        )
        parts.guard.enter_pass(parts.state.step, gradients.place)
        outcome, began = None, time.perf_counter()
        try:
            parts.signals.is_interruptible = True
            parts.digester.begin_pass(gradients)
            parts.observers.on_pass_start(step.number, gradients)
            if joint and isinstance(gradients, JointPass):  # Accumulate.
                result = gradients.run(joint, local.micro_batches, partial(_prefetch_some, local_batches, local))
                parts.stopwatch.add_exchange(result.waiting, result.communication)
                began += result.waiting + result.communication
                yield result.loss
            else:
                yield from gradients.accumulate(local_batches.prefetch(local))
            parts.signals.is_interruptible = False
            summary = self._exchange(step, gradients, local_batches, began)  # Exchange.
            if local.leaves_a_worker_idle(parts.comm.workers):
                # Not after the reduction: survivors of a death in this collective could not undo its merged buffers.
                parts.attached.share_attributes(local.first_busy_rank)
            outcome = gradients.reduce(summary.gradients)  # Reduce.
            parts.balancer.summing_seconds = parts.stopwatch.end_reduction()
        finally:
            parts.signals.is_interruptible = False
            step.gradients = None
            parts.guard.exit_pass(step.number, outcome)
        step.means = step.means | outcome.means
        step.passes += 1
        self._commit(step, outcome.tokens)  # Commit.
        parts.observers.on_pass_end(step.number, outcome)  # Notify.
        step.last_seed = derive(step.seed, "after", step.passes)
        reseed(step.last_seed, parts.device)

    def _saving_if_loading_fails(self, local_batches: LocalBatches) -> Iterator[LocalBatch]:
        """A sharded stream's workers hear of a bad shard or a death between two steps, where the state is whole."""
        start = self._state.position
        try:
            yield from local_batches
        except ShardError:
            if self._state.position is not start:
                self._parts.checkpointer.between_steps(self._state, None, signals_exchanged=False, must_save=True)
            raise
        except WorkerError:
            if self._state.position is not start:
                self._parts.rescuer.note_boundary(self._state, None)
            raise

    def _begin_step(self, local: LocalBatch) -> Step:
        parts, number = self._parts, self._parts.state.step
        parts.attached.check_drift_now_and_then(number)
        parts.sharding.before_batch()
        parts.checkpointer.note_step_start()
        parts.observers.on_step_start(number, local)
        parts.guard.enter_batch()
        seed = self._schedule.step_seed(local.start)
        reseed(seed, parts.device)
        return Step(number, local, seed, last_seed=seed, own_checksum=parts.digester.begin_step(local))

    def _end_step(self, step: Step, *, may_have_failed: bool = False) -> None:
        parts = self._parts
        if step.is_committed:
            loss, samples = step.means.get("loss", math.nan), step.local.global_samples
            parts.digester.end_step(
                parts.state.step, loss, samples, step.data_checksum, may_have_failed=may_have_failed
            )
        parts.observers.on_step_end()

    def _exchange(self, step: Step, gradients: GradientPass, local_batches: LocalBatches, began: float) -> StepSummary:
        """`began` is the time at which the pass did."""
        parts, local = self._parts, step.local
        activity = f"training step {step.number}"
        if step.passes:
            activity += f", loop {step.passes + 1} over its batch"
        report, pace = gradients.report(), None
        parts.digester.after_wait()
        if parts.engine.collectives.has_seen_one:
            parts.balancer.stop_dealing()
        if not step.passes:
            busy = parts.stopwatch.loading_seconds + time.perf_counter() - began
            pace = parts.balancer.measure(local, busy, local_batches)
        times = parts.stopwatch.begin_exchange()
        own = StepReport(report, local.summary(), parts.signals.report(), times, pace, step.own_checksum)
        message = parts.comm.combine(activity, own.pack(), partial(summarize, gradients, parts.stopwatch))
        summary = StepSummary.unpack(message)
        parts.stopwatch.end_exchange(summary.exchange_seconds)
        step.data_checksum = summary.data_checksum
        if summary.signal:
            parts.signals.agree(summary.signal)
        if summary.data:
            self._source.require_same(summary.data)
        if summary.paces:
            parts.balancer.update(summary.paces, local_batches)
        return summary

    def _commit(self, step: Step, tokens: float) -> None:
        """A step counts once, at the end of its first pass."""
        if not step.is_committed:
            step.is_committed = True
            loss = step.means.get("loss", math.nan)
            self._parts.state.commit(self._state, step.local.end, step.local.global_samples, tokens, loss)

    @contextmanager
    def _running(self) -> Iterator[None]:
        parts = self._parts
        if not self._state.position.batches:  # Other loops may have run since `run.batches` was called.
            self._state.first_step = self._schedule.first_step = parts.state.step
        parts.checkpointer.note_loop_start(self._state)
        parts.rescuer.note_loop_start()
        parts.state.loops.enter(self._state)
        parts.history.note_loop_start(self._state, is_catching_up=parts.resumer.is_catching_up)
        try:
            parts.observers.on_loop_start(self._source, self._state.position)
            yield
        finally:
            parts.rescuer.settle()
            parts.observers.on_loop_end()
            parts.state.loops.exit(self._state)

    def _end(self, *, has_trained: bool) -> None:
        parts, state = self._parts, self._state
        state.status = "ended"
        state.read_until = None
        was_catching_up = parts.resumer.is_catching_up
        if was_catching_up:  # The checkpoint was taken after this loop's last batch.
            self._source.fast_forward(state.position)
            parts.resumer.arrive(will_train=False)
        if has_trained or not was_catching_up:
            parts.history.note_loop_exit(state)
        if has_trained or was_catching_up:
            parts.rescuer.note_boundary(state, None)
            parts.checkpointer.between_steps(state, None, signals_exchanged=False)

    def _leave(self, step: Step) -> None:
        """The script has left the loop by `break`, or by an exception that the run has yet to hear of."""
        parts, state = self._parts, self._state
        parts.signals.is_interruptible = False
        parts.rescuer.settle()
        state.status = "left"
        state.exit_seed = step.last_seed
        state.peeked = not state.position.batches
        state.read_until = None if step.is_committed else step.local.end
        if parts.guard.is_between_passes:
            parts.history.note_loop_exit(state)
        is_latest_step = parts.state.step - step.number <= 1
        leads = parts.state.loops.leads(state)
        if is_latest_step and leads and parts.guard.is_between_passes and not state.peeked:
            # What the script has drawn in this batch cannot be drawn again by a resumed run.
            state.exit_seed = derive(step.last_seed, "left")
            reseed(state.exit_seed, parts.device)
            self._end_step(step, may_have_failed=True)
            parts.checkpointer.after_break()
            if step.is_committed:
                parts.rescuer.note_boundary(state, None, after_break=True)

    def _skip(self) -> Iterator[Batch]:
        """The loop had ended before the checkpoint. If it only peeked at its first batch, it gets that again."""
        parts, state = self._parts, self._state
        if state.status == "left" and (state.peeked or not state.position.batches):
            with parts.loaders.open(self._source, Position()) as local_batches:
                local, seed = next(local_batches), self._schedule.step_seed(Position())
                reseed(seed, parts.device)
                step = Step(parts.state.step, local, seed, seed, is_committed=True)
                yield Batch(step, partial(self.run_pass, local_batches), parts.guard)
        self._source.fast_forward(state.read_until or state.position)
        parts.resumer.after_skipped_loop(state)
        reseed(self._schedule.end_seed() if state.exit_seed is None else state.exit_seed, parts.device)


def _prefetch_some(batches: LocalBatches, local: LocalBatch, some: list[MicroBatch]) -> Iterator[MicroBatch]:
    return batches.prefetch(local._replace(micro_batches=some))
