"""uneven-weighting, redundant-sync and gradient-scale: what becomes of the ranks' own gradients."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean, median

import numpy as np

from abreast.check import source
from abreast.check.evidence import Evidence
from abreast.check.findings import Checked, Finding, Unchecked, Verdict
from abreast.check.judges.divergence import Rounds
from abreast.check.records import Mean, Pass, Round
from abreast.report.wording import number, plural

_LEAVE_TRACES = ("replicas-diverge", "collective-mismatch")
_CLOSE = 2e-3
_DIVIDE = "p.grad /= dist.get_world_size()"


def judge(evidence: Evidence) -> Iterator[Verdict]:
    rounds, ranks = evidence.early_rounds, list(evidence.trainers)
    steps = plural(len(rounds), "step")
    found = filter(None, [_uneven(rounds, ranks), _redundant(rounds, ranks), _clipped(rounds, ranks)])
    yield from (replace(finding, follows=_LEAVE_TRACES) for finding in found)
    if any(one.means for by_rank in rounds for own in by_rank.values() for one in own.passes):
        yield Checked("uneven-weighting", f"the means in the loss over {steps}")
    else:
        yield Unchecked("uneven-weighting", "no mean or sum was recognised in the loss")
    yield Checked("redundant-sync", steps) if rounds else Unchecked("redundant-sync", "no whole step was seen")
    shares = [own for own in map(_shares, rounds) if own is not None]
    if len(shares) > len(rounds) / 2:
        yield from (replace(one, follows=_LEAVE_TRACES) for one in filter(None, [_scale(rounds, ranks, shares)]))
        yield Checked("gradient-scale", steps)
    else:
        yield Unchecked("gradient-scale", "no update was seen to use a weighted sum of the ranks' own gradients")


def _first(rounds: Rounds) -> Round:
    return next(iter(rounds.values()))


def _shares(rounds: Rounds) -> list[float] | None:
    """The factor with which each rank's own gradient went into the update."""
    first = _first(rounds)
    names = [name for name in first.used if all(name in one.local for one in rounds.values())]
    if not names:
        return None
    used = np.array([first.used[name] for name in names]).ravel()
    own = np.array([np.ravel([one.local[name] for name in names]) for one in rounds.values()]).T
    if not np.isfinite(own).all() or not np.isfinite(used).all() or not used.any():
        return None
    factors = np.linalg.lstsq(own, used, rcond=1e-5)[0]
    return factors.tolist() if np.linalg.norm(own @ factors - used) < 0.02 * np.linalg.norm(used) else None  # type: ignore[no-any-return]


def _are_alike(values: Sequence[float]) -> bool:
    return all(math.isclose(value, values[0], rel_tol=_CLOSE) for value in values)


def _is_uneven(means: Sequence[Mean]) -> bool:
    """Each mean has the same say, although they are over different counts."""
    return _are_alike([mean.factor for mean in means]) and not _are_alike([mean.count for mean in means])


def _uneven_terms(passes: Sequence[Pass]) -> Sequence[Mean] | None:
    if len({(one.site, len(one.means)) for one in passes}) > 1:
        return None
    return next(filter(_is_uneven, zip(*(one.means for one in passes), strict=True)), None)


def _uneven(rounds: Sequence[Rounds], ranks: list[int]) -> Finding | None:
    found = []
    for step, by_rank in enumerate(rounds, 1):
        across = list(zip(*(one.passes for one in by_rank.values()), strict=False))
        shares = _shares(by_rank)
        if shares is not None and not all(math.isclose(share, shares[0], rel_tol=0.01) for share in shares):
            continue  # The gradients are weighted afterwards.
        if shares is None and not any(one.ddp for one in _first(by_rank).passes) and _gathers_counts(_first(by_rank)):
            continue
        own = _first(by_rank).passes
        # An epoch's short last batch is no mistake of this kind.
        within = [[one for one in own if one.rows == own[0].rows]] if shares is not None else []
        for passes, whose in [*((passes, "ranks") for passes in across), *((passes, "passes") for passes in within)]:
            if terms := _uneven_terms(passes):
                found.append((step, passes[0], terms, whose))
                break
    if len(found) < max(2, 0.4 * len(rounds)):
        return None
    step, first, terms, whose = max(
        found, key=lambda one: max(m.count for m in one[2]) / (min(m.count for m in one[2]) or 1)
    )
    counts = ", ".join(number(mean.count) for mean in terms[:8])
    words = f"In {len(found)} of {len(rounds)} steps, the {whose}' losses are means over different numbers of items, "
    words += f"such as {counts} in step {step}, and are averaged with equal weight."
    cause = "An item counts for more where there are few, so the result depends on how the batch is divided."
    fix = "dist.all_reduce(count); loss = losses.sum() * dist.get_world_size() / count"
    level = "note" if any(mean.by_class for mean in terms) else "warning"
    return Finding("uneven-weighting", level, ranks, source.line_of_the_loss(first.site), words, cause, fix)  # type: ignore[arg-type]


def _gathers_counts(one: Round) -> bool:
    """With no optimizer to look at, a number that is sent beside the gradients may be their weight."""
    return any(call.elements == 1 for call in one.calls)


def _is_synced(one: Round) -> bool:
    return bool(one.passes[-1].ddp) and set(one.passes[-1].ddp.values()) == {"synced"}


def _redundant(rounds: Sequence[Rounds], ranks: list[int]) -> Finding | None:
    repeats = []
    for by_rank in rounds:
        first = _first(by_rank)
        calls = [
            [c for c in one.calls if (c.on, c.phase) == ("gradients", "before update")] for one in by_rank.values()
        ]
        is_averaged = _is_synced(first) and all(one.reduced == first.reduced for one in by_rank.values())
        if is_averaged and sum(call.elements for call in calls[0] if "reduce" in call.text) > first.elements / 2:
            repeats.append((calls[0], min(sum(call.seconds for call in own) for own in calls)))
    if len(repeats) <= len(rounds) / 2:
        return None
    needless, seconds = repeats[0][0], median(seconds for _, seconds in repeats)
    count = plural(len(needless), "all-reduce")
    words = f"Each step loses {number(seconds * 1e3)} ms in {count} of gradients that already agree."
    cause = "DistributedDataParallel has averaged them in the backward pass."
    return Finding("redundant-sync", "note", ranks, needless[0].site, words, cause, "loss.backward(); optimizer.step()")


def _clipped(rounds: Sequence[Rounds], ranks: list[int]) -> Finding | None:
    for first in map(_first, rounds[:8]):
        later = [call for call in first.calls if (call.on, call.phase) == ("gradients", "before update")]
        if first.early_clip and later and not _is_synced(first):
            words = "Each rank clips its own gradient, and the results are then averaged."
            cause = "That is not the clipped average, and changes with the number of ranks."
            fix = "torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)  # after the all-reduce"
            return Finding("gradient-scale", "note", ranks, first.early_clip, words, cause, fix)
    return None


def _scale(rounds: Sequence[Rounds], ranks: list[int], shares: Sequence[Sequence[float]]) -> Finding | None:
    workers, first = len(ranks), _first(rounds[0])
    factor = median(fmean(own) for own in shares) * workers
    calls = [call for call in first.calls if call.on == "gradients"]
    site = calls[0].site if calls else first.passes[-1].site
    rates = [update.optimizer for update in first.updates] or [source.line_of_the_update(first.passes[-1].site)]
    code = " ".join(map(source.statement_at, rates))
    means = [mean for one in first.passes for mean in one.means]
    weight = sum(mean.factor for mean in means if mean.count > 1)
    if math.isclose(factor, workers, rel_tol=0.02):
        # A loss or a rate that has been divided beforehand.
        if re.search(r"/ ?[\w.]*(world|size)", code) or not any(math.isclose(mean.factor, 1) for mean in means):
            return None
        if not weight or any(_is_prescaled(one, workers) for one in first.passes):
            return None
        cause, fix = "They are summed and never divided.", f"{_DIVIDE}  # after the all-reduce"
    elif math.isclose(factor, 1 / workers, rel_tol=0.02) and len(first.passes) != workers:
        site = site if calls else source.next_line_like(site, r"grad.*( /= |\.div_\()")
        cause, fix = "They are divided twice by the number of ranks.", f"# {_DIVIDE}: once only, and DDP has done it"
    else:
        return None
    words = f"The update uses {factor:.3g} times the mean of the ranks' gradients."
    return Finding("gradient-scale", "note", ranks, site, words, cause, fix)


def _is_prescaled(one: Pass, workers: int) -> bool:
    return bool(one.rows) and any(mean.count == one.rows * workers for mean in one.means)
