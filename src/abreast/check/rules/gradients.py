"""uneven-weighting, redundant-sync and gradient-scale: what becomes of the ranks' own gradients."""

import math
import re
from collections.abc import Iterator, Sequence
from statistics import fmean, median

import numpy as np

from abreast.check import source
from abreast.check.findings import Checked, Finding, Level, RuleResult, Unchecked
from abreast.check.observations import Observations, StepsByRank, first_of
from abreast.check.records import BackwardPass, Collective, LossTerm, TrainingStep
from abreast.check.rules.one_worker import FirstSteps
from abreast.report.wording import number, plural

_FOLLOWS = ("replicas-diverge", "collective-mismatch", "different-data")  # These errors also distort the gradients.
_CLOSE = 2e-3
_DIVIDE = "p.grad /= dist.get_world_size()"


def check(observed: Observations) -> Iterator[RuleResult]:
    steps, ranks = observed.early_steps, list(observed.trainers)
    step_count = plural(len(steps), "step")
    shares = [_shares(by_rank) for by_rank in steps]
    known_shares = [own for own in shares if own is not None]
    findings = [_uneven(steps, ranks, shares), _redundant(steps, ranks), _clipped(steps, ranks)]
    findings.append(_synced_in_vain(steps, ranks))
    if any(backward.terms for by_rank in steps for step in by_rank.values() for backward in step.passes):
        yield Checked("uneven-weighting", f"the means in the loss over {step_count}")
    else:
        yield Unchecked("uneven-weighting", "no mean or sum was recognised in the loss")
    yield Checked("redundant-sync", step_count) if steps else Unchecked("redundant-sync", "no whole step was seen")
    if len(known_shares) > len(steps) / 2:
        first_steps = _beside_one_worker(observed, shares[0])
        ratio = next(filter(None, first_steps.term_ratios()), None) if first_steps else None
        findings.append(_scale(steps, ranks, known_shares, ratio))
        if first_steps and not any(finding and finding.kind != "redundant-sync" for finding in findings):
            findings.append(first_steps.compare())
        yield Checked(
            "gradient-scale", f"{step_count}, {'and the first' if first_steps else 'but none'} against one worker's"
        )
    else:
        yield Unchecked("gradient-scale", "no update was seen to use a weighted sum of the ranks' own gradients")
    yield from (finding._replace(follows=_FOLLOWS) for finding in findings if finding)


def _beside_one_worker(observed: Observations, shares: list[float] | None) -> FirstSteps | None:
    """There is nothing to compare with if the ranks' first gradients are not averaged, as in local SGD."""
    if observed.alone is None or not shares or min(shares) < 1e-3 * max(shares):
        return None
    step = next(observed.alone.steps(), None)
    return FirstSteps(observed, observed.alone, step, shares) if step else None


def _shares(steps: StepsByRank) -> list[float] | None:
    """Return the factor with which each rank's own gradient went into the update, if such factors explain it."""
    first = first_of(steps)
    names = [name for name in first.used if all(name in step.local for step in steps.values())]
    if not names:
        return None
    used = np.array([first.used[name] for name in names]).ravel()
    own = np.array([np.ravel([step.local[name] for name in names]) for step in steps.values()]).T
    if not np.isfinite(own).all() or not np.isfinite(used).all() or not used.any():
        return None
    factors = np.linalg.lstsq(own, used, rcond=1e-5)[0]
    return list(map(float, factors)) if np.linalg.norm(own @ factors - used) < 0.02 * np.linalg.norm(used) else None


def _are_alike(values: Sequence[float]) -> bool:
    return all(math.isclose(value, values[0], rel_tol=_CLOSE) for value in values)


def _is_uneven(means: Sequence[LossTerm]) -> bool:
    """Return whether the means have equal weight, although they are over different counts."""
    return _are_alike([mean.factor for mean in means]) and not _are_alike([mean.count for mean in means])


def _uneven_terms(passes: Sequence[BackwardPass]) -> Sequence[LossTerm] | None:
    if len({(backward.site, len(backward.terms)) for backward in passes}) > 1:
        return None
    return next(filter(_is_uneven, zip(*(backward.terms for backward in passes), strict=True)), None)


def _uneven(steps: Sequence[StepsByRank], ranks: list[int], all_shares: list[list[float] | None]) -> Finding | None:
    found = []
    for index, (by_rank, shares) in enumerate(zip(steps, all_shares, strict=True)):
        own = first_of(by_rank)
        if shares is not None and not all(math.isclose(share, shares[0], rel_tol=0.01) for share in shares):
            continue  # The gradients are weighted afterwards.
        sends_a_number = any(call.elements == 1 for call in own.calls)
        if shares is None and sends_a_number and not any(backward.ddp for backward in own.passes):
            continue  # There is no optimizer to look at, and that number may be the gradients' weight.
        groups = [(list(passes), "ranks") for passes in zip(*(step.passes for step in by_rank.values()), strict=False)]
        if shares is not None:  # An epoch's short last batch is no mistake of this kind.
            groups.append(([backward for backward in own.passes if backward.rows == own.passes[0].rows], "passes"))
        for passes, whose in groups:
            if terms := _uneven_terms(passes):
                ratio = max(term.count for term in terms) / (min(term.count for term in terms) or 1)
                found.append((ratio, index + 1, passes[0].site, terms, whose))
                break
    if len(found) < max(2, 0.4 * len(steps)):
        return None
    _, step_number, site, terms, whose = max(found, key=lambda example: example[0])
    counts = ", ".join(number(term.count) for term in terms[:8])
    evidence = f"In {len(found)} of {len(steps)} steps, the {whose}' losses are means over different numbers of items, "
    evidence += f"such as {counts} in step {step_number}, and are averaged with equal weight."
    cause = "An item counts for more where there are few, so the result depends on how the batch is divided."
    fix = "dist.all_reduce(count); loss = losses.sum() * dist.get_world_size() / count"
    level: Level = "note" if any(term.by_class for term in terms) else "warning"
    return Finding("uneven-weighting", level, ranks, source.line_of_the_loss(site), evidence, cause, fix)


def _is_synced(step: TrainingStep) -> bool:
    return set(step.passes[-1].ddp.values()) == {"synced"}


def _sent_by_hand(step: TrainingStep) -> list[Collective]:
    return [call for call in step.calls if call.payload == "gradients" and call.phase == "before update"]


def _redundant(steps: Sequence[StepsByRank], ranks: list[int]) -> Finding | None:
    repeats = []
    for by_rank in steps:
        first, calls = first_of(by_rank), [_sent_by_hand(step) for step in by_rank.values()]
        is_averaged = _is_synced(first) and all(step.reduced == first.reduced for step in by_rank.values())
        if is_averaged and sum(call.elements for call in calls[0] if "reduce" in call.text) > first.elements / 2:
            repeats.append((calls[0], min(sum(call.seconds for call in own) for own in calls)))
    if len(repeats) <= len(steps) / 2:
        return None
    needless, seconds = repeats[0][0], median(seconds for _, seconds in repeats)
    count = plural(len(needless), "all-reduce")
    evidence = f"Each step loses {number(seconds * 1e3)} ms in {count} of gradients that already agree."
    cause = "DistributedDataParallel has averaged them in the backward pass."
    fix = "loss.backward(); optimizer.step()"
    return Finding("redundant-sync", "note", ranks, needless[0].site, evidence, cause, fix)


def _synced_in_vain(steps: Sequence[StepsByRank], ranks: list[int]) -> Finding | None:
    for passes in (first_of(by_rank).passes for by_rank in steps):
        if wasted := [
            backward for backward in passes[:-1] if backward.is_under_no_sync and "synced" in backward.ddp.values()
        ]:
            evidence = f"{len(wasted)} of the {len(passes)} backward passes of an update run under no_sync(), and are "
            evidence += "all-reduced all the same."
            cause = "DistributedDataParallel decides that in the forward pass, which stands outside no_sync()."
            fix = "with model.no_sync(): criterion(model(x), y).backward()  # the forward pass too"
            return Finding("redundant-sync", "note", ranks, wasted[0].site, evidence, cause, fix)
    return None


def _clipped(steps: Sequence[StepsByRank], ranks: list[int]) -> Finding | None:
    for first in map(first_of, steps[:8]):
        if first.early_clip and _sent_by_hand(first) and not _is_synced(first):
            evidence = "Each rank clips its own gradient, and the results are then averaged."
            cause = "That is not the clipped average, and changes with the number of ranks."
            fix = "torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)  # after the all-reduce"
            return Finding("gradient-scale", "note", ranks, first.early_clip, evidence, cause, fix)
    return None


def _scale(
    steps: Sequence[StepsByRank], ranks: list[int], shares: Sequence[Sequence[float]], ratio: float | None
) -> Finding | None:
    """`ratio` is the loss's weight over that on one worker. It tells a division by the passes from one by ranks."""
    workers, first = len(ranks), first_of(steps[0])
    factor = median(fmean(own) for own in shares) * workers
    calls = [call for call in first.calls if call.payload == "gradients"]
    site = calls[0].site if calls else first.passes[-1].site
    rates = [update.optimizer for update in first.updates] or [source.line_of_the_update(first.passes[-1].site)]
    code = " ".join(map(source.statement_at, rates))
    means = [term for backward in first.passes for term in backward.terms]
    weight = sum(mean.factor for mean in means if mean.count > 1)
    if math.isclose(factor, workers, rel_tol=0.02):
        # The loss or the learning rate may have been divided beforehand.
        if re.search(r"/ ?[\w.]*(world|size)", code) or not any(math.isclose(mean.factor, 1) for mean in means):
            return None
        counts = [(term.count, backward.rows) for backward in first.passes for term in backward.terms]
        is_divided = any(rows and count == rows * workers for count, rows in counts) and (ratio or 1) < 1.5
        if not weight or is_divided:
            return None
        cause, fix = "They are summed and never divided.", f"{_DIVIDE}  # after the all-reduce"
    elif math.isclose(factor, 1 / workers, rel_tol=0.02) and (len(first.passes) != workers or (ratio or 1) < 0.75):
        site = site if calls else source.next_line_like(site, r"grad.*( /= |\.div_\()")
        cause, fix = "They are divided twice by the number of ranks.", f"# {_DIVIDE}: once only, and DDP has done it"
    else:
        return None
    evidence = f"The update uses {factor:.3g} times the mean of the ranks' gradients."
    return Finding("gradient-scale", "note", ranks, site, evidence, cause, fix)
