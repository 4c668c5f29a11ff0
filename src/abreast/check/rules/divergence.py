"""Explains why the ranks' weights have begun to differ, from the step in which it happened."""

from collections.abc import Mapping
from typing import NamedTuple

from abreast.check import distances, source
from abreast.check.findings import Finding, at
from abreast.check.observations import StepsByRank, first_of
from abreast.check.records import Site, WeightInfo
from abreast.errors import name_ranks

_ROUNDING = 1e-5  # A difference below this share of the whole gradient's size is rounding.
_UNFREEZES = r"requires_grad(_\(| = |=)(?!False)"
_CHANGES_IN_PLACE = r"init\.|reset_parameters|\.apply\(|\.data\b|\.(copy|normal|uniform|zero|add|mul|fill)_\("
_SETS_THE_RATE = r"\['lr'\] .?= "
_AVERAGE = "dist.all_reduce(p.grad); p.grad /= dist.get_world_size()"
_BROADCAST = "for p in model.parameters(): dist.broadcast(p.data, src=0)"
_UNAWAITED = (
    "An asynchronous all-reduce is not waited for, so the update races with it.",
    "dist.all_reduce(p.grad, async_op=True).wait()  # or keep the handles, and wait for all before the update",
)


class Cause(NamedTuple):
    name: str
    site: Site
    text: str
    fix: str


def find_cause(weight: WeightInfo, before: StepsByRank | None, now: StepsByRank | None) -> Cause | None:
    """Explain a difference that has opened between two steps. Return None if it is only rounding."""
    name = weight.name
    if before is None or not any(name in step.weights for step in before.values()):
        assert now is not None
        return _of_gradients(weight, now) or _of_load(name, now) or _of_start(weight, now)
    if now is not None and (load := _of_load(name, now)) and not _differs_after_step(name, before):
        return load
    return _of_gradients(weight, before) or _of_optimizer(name, before) or _of_unknown(name, before, now)


def _under_a_test_of_the_rank(near: Site, pattern: str) -> Site:
    return next(filter(source.depends_on_the_rank, source.lines_like(near, pattern)), None)


def _gradients_differ(name: str, by_rank: Mapping[int, Mapping[str, distances.Sketch]]) -> bool:
    own = distances.of(name, by_rank)
    whole = max(distances.total_size(sketches.values()) for sketches in by_rank.values())
    return 0 < len(own) < len(by_rank) or distances.spread(own) > _ROUNDING * whole


def _differs_after_step(name: str, steps: StepsByRank) -> bool:
    return distances.spread(distances.of(name, {rank: step.after for rank, step in steps.items()})) > 0


def _of_gradients(weight: WeightInfo, steps: StepsByRank) -> Cause | None:
    name, first = weight.name, first_of(steps)
    applied = {rank: step.applied for rank, step in steps.items()}
    reduced_differ = _gradients_differ(
        name, {rank: step.reduced or step.used or step.local for rank, step in steps.items()}
    )
    calls = [call for call in first.calls if call.payload == "gradients"]
    in_time = [call for call in calls if call.phase != "after update"]
    if any(name in own for own in applied.values()):
        if not _gradients_differ(name, applied):
            return None
    elif not reduced_differ or (in_time and not any(call.is_pending for call in in_time)):
        return None
    last = next((found for found in reversed(first.passes) if weight.wrapped_at in found.ddp), first.passes[-1])
    update = next((found.site for found in first.updates if name in found.names), source.line_of_the_update(last.site))

    if pending := next((call for step in steps.values() for call in step.calls if call.is_pending), None):
        return Cause(name, pending.site, *_UNAWAITED)
    if all(call.is_guessed for call in calls) and sum(call.elements for call in calls) < first.elements / 2:
        calls = in_time = []  # These are rather metrics that have a weight's shape.
    if calls and not in_time and reduced_differ:
        text = "The gradients are averaged only after the update, which has used each rank's own."
        return Cause(name, calls[0].site, text, f"{_AVERAGE}  # before {at(update)}")
    if weight.wrapping in ("added", "unfrozen") and not in_time:
        text = f"It was {weight.wrapping} after DistributedDataParallel had wrapped the model at "
        text += f"{at(weight.wrapped_at)}, so its gradient is never averaged."
        unfrozen_at = max(source.lines_like(weight.wrapped_at, _UNFREEZES), default=None)
        site = (weight.created_at if weight.wrapping == "added" else unfrozen_at) or weight.wrapped_at
        return Cause(name, site, text, "model = DistributedDataParallel(model.module)  # again, after the change")
    if not reduced_differ:
        text = "The ranks' gradients agree after the backward pass, and something changes them before the update."
        return Cause(name, update, text, f"{_AVERAGE}  # after the change, or make it alike on every rank")
    if weight.wrapping == "wrapped" and not in_time:
        return _of_wrapped(weight, steps, update)
    if in_time:
        text = "Gradients are sent here, but those that the update uses still differ. "
        text += "The result may go into a copy, come too late, reach one rank only, or leave this parameter out."
        return Cause(name, in_time[0].site, text, f"for p in model.parameters(): {_AVERAGE}")
    text = "Nothing averages the gradients, so each rank trains a model of its own."
    return Cause(name, update, text, "model = torch.nn.parallel.DistributedDataParallel(model)")


def _of_wrapped(weight: WeightInfo, steps: StepsByRank, update: Site) -> Cause:
    name, wrapper, passes = weight.name, weight.wrapped_at, first_of(steps).passes
    through = [backward for backward in passes if wrapper in backward.ddp]
    if not through or (passes[-1] is not through[-1] and len(first_of(steps).updates) == 1):
        text = f"The forward pass goes around the DistributedDataParallel of {at(wrapper)}, through .module or the "
        text += "original model, so the gradients are never averaged."
        site = passes[-1].forward or passes[-1].site
        return Cause(name, site, text, "output = ddp_model(inputs)  # call the wrapper")
    if through[-1].ddp[wrapper] == "no_sync":
        text = f"The last pass before the update, at {at(through[-1].site)}, runs under no_sync() and averages nothing."
        fix = "with contextlib.nullcontext() if is_last_pass else model.no_sync():"
        return Cause(name, update, text, fix)
    if weight.group_size == 1:
        text = "DistributedDataParallel was given a process group of one rank, so its all-reduce does nothing."
        return Cause(name, wrapper, text, "model = DistributedDataParallel(model)  # with the default group")
    if name in through[-1].unhooked:
        text = f"The parameters were converted or moved after the wrapper of {at(wrapper)} was made. That has dropped "
        text += "its hooks, even if they were converted back, so the gradients are no longer averaged."
        site = first_of(steps).conversion or through[-1].site
        return Cause(name, site, text, "exported = copy.deepcopy(model.module)  # convert a copy, or wrap again")
    if passes[-1] is not through[-1]:
        text = "A second backward pass follows one forward pass through DistributedDataParallel, which averages once."
        return Cause(name, passes[-1].site, text, "(first_loss + second_loss).backward()  # once for each forward pass")
    text = "The cause is not known. The passes go through DistributedDataParallel, and yet the gradients differ after "
    return Cause(name, through[-1].site, text + "them. If it has a communication hook, see whether that averages.", "")


def unawaited(steps: StepsByRank, number: int) -> Finding | None:
    """Report a race also if it did no harm, since one that is won on a laptop may be lost on a cluster."""
    pending = {rank: call for rank, step in steps.items() for call in step.calls if call.is_pending}
    if not pending:
        return None
    call = first_of(pending)
    evidence = f"In step {number}, {name_ranks(pending)} made the update while {call.text} on a gradient was under way."
    return Finding("replicas-diverge", "error", list(pending), call.site, evidence, *_UNAWAITED)


def _of_load(name: str, steps: StepsByRank) -> Cause | None:
    for site in dict.fromkeys(site for step in steps.values() for site in reversed(step.loads)):
        loaders = [rank for rank, step in steps.items() if site in step.loads]
        if len(loaders) < len(steps):
            text = f"Only {name_ranks(loaders)} loaded this state, and nothing sent it to the others afterwards."
            return Cause(name, site, text, "model.load_state_dict(torch.load(path))  # on every rank")
    return None


def _of_start(weight: WeightInfo, steps: StepsByRank) -> Cause:
    if weight.wrapping == "wrapped":
        text = f"The ranks' initial weights differ: some changed them after the wrapper of {at(weight.wrapped_at)}."
        site = _under_a_test_of_the_rank(weight.wrapped_at, _CHANGES_IN_PLACE) or weight.wrapped_at
        return Cause(weight.name, site, text, f"{_BROADCAST}  # after the change")
    backward = first_of(steps).passes[0].site
    text = "The ranks begin with different initial weights, so averaged gradients do not keep them together."
    site = weight.created_at or next(iter(source.lines_like(backward, _UNFREEZES)), backward)
    return Cause(weight.name, site, text, _BROADCAST)


def _of_optimizer(name: str, steps: StepsByRank) -> Cause | None:
    updates = {rank: update for rank, step in steps.items() for update in step.updates if name in update.names}
    if len(updates) < 2:
        return None
    (first_rank, first), *rest = updates.items()
    for rank, update in rest:
        if key := next((key for key, value in first.options.items() if update.options.get(key) != value), None):
            scheduler = next(filter(None, (step.scheduler for step in steps.values())), None)
            what = "learning rate" if key.split()[0] == "lr" else "option"
            text = f"The optimizer's {what} differs by rank: {key} is {first.options[key]} on rank {first_rank}, and "
            text += f"{update.options.get(key)} on rank {rank}. A scheduler may run on one rank, or on its own loss."
            fix = "dist.all_reduce(loss); scheduler.step(loss)  # on every rank, and no rank in the rate"
            by_hand = max(source.lines_like(first.site, _SETS_THE_RATE), default=None)
            site = _under_a_test_of_the_rank(first.site, _SETS_THE_RATE) or scheduler or by_hand or first.optimizer
            return _of_load(name, steps) or Cause(name, site, text, fix)
        if update.state != first.state:
            text = f"The optimizer has {first.state} on rank {first_rank}, and {update.state} on rank {rank}: "
            text += "one of them has loaded it alone, or has skipped a step."
            load, fix = _of_load(name, steps), "optimizer.load_state_dict(state)  # on every rank"
            return Cause(name, load.site if load else first.site, text, fix)
    return None


def _of_unknown(name: str, before: StepsByRank, now: StepsByRank | None) -> Cause | None:
    """Blame only a gap that has opened suddenly, and that is not small beside the update itself."""
    first = first_of(before)
    old = distances.of(name, {rank: step.weights for rank, step in before.items()})
    later = {rank: step.weights for rank, step in now.items()} if now else {r: step.after for r, step in before.items()}
    gap, own = distances.spread(distances.of(name, later)), first_of(later)
    moved = {key: distances.distance(sketch, own[key]) for key, sketch in first.weights.items() if key in own}
    gradient_gap = distances.spread(distances.of(name, {rank: step.applied for rank, step in before.items()}))
    is_sudden = gap > max(2 * distances.spread(old), 1e-2 * moved.get(name, 0), 1e-4 * max(moved.values(), default=0))
    if not is_sudden or (gradient_gap and _differs_after_step(name, before)):
        return None
    site = first.updates[-1].site if first.updates else source.line_of_the_update(first.passes[-1].site)
    if len({(len(step.passes), len(step.updates)) for step in before.values()}) > 1:
        text = "Some ranks skip an update that others make, perhaps on a test of their own loss."
        return Cause(name, site, text, "dist.all_reduce(skip, dist.ReduceOp.MAX)  # decide together")
    if first.updates and not _differs_after_step(name, before):
        site = _under_a_test_of_the_rank(site, _CHANGES_IN_PLACE) or site
        text = "The ranks agree after the optimizer's step, and something else then changes the weights on some."
    else:
        text = "The gradients agree, but the update differs by rank, as with a learning rate or noise of its own."
    return Cause(name, site, text, f"{_BROADCAST}  # or change them alike")
