"""gradient-scale: compares the first step with that of the same script on one worker."""

import math
from collections.abc import Sequence
from itertools import islice, takewhile
from statistics import fmean

import numpy as np

from abreast.check import source
from abreast.check.findings import Finding
from abreast.check.observations import Observations, ProcessLog, first_of
from abreast.check.records import BackwardPass, Ids, RandomDraw, Sketches, TrainingStep, joined
from abreast.report.wording import plural

_ROUNDING = 0.03  # With 16 bits, a gradient changes by about a hundredth with the way in which it is added up.
_SAME_WEIGHT = 0.1


class FirstSteps:
    def __init__(self, observed: Observations, alone: ProcessLog, step: TrainingStep, shares: Sequence[float]) -> None:
        """`shares` are the factors with which the ranks' own gradients went into their first update."""
        self._observed = observed
        self._steps, self._step = observed.early_steps[0], step
        self._alone = alone
        self._shares = shares

    def term_ratios(self) -> list[float | None]:
        """For each mean in the loss, its weight in the update over that on one worker. Any rows will do for this.

        It is None for a term that is no mean over the rank's own rows, such as one over gathered rows.
        """
        many = [
            (share, one) for share, step in zip(self._shares, self._steps.values(), strict=True) for one in step.passes
        ]
        alone = [(self._own_share(), backward) for backward in self._step.passes]
        counts = {len(backward.terms) for _, backward in many + alone}
        ratios: list[float | None] = []
        for index in range(counts.pop() if len(counts) == 1 else 0):
            (weight, items), (own_weight, own_items) = _weigh(many, index), _weigh(alone, index)
            is_comparable = 0.7 < items / own_items < 1.4 and own_weight and math.isfinite(weight / own_weight)
            ratios.append(weight / own_weight if is_comparable else None)
        return ratios

    def compare(self) -> Finding | None:
        workers, gradients = len(self._steps), self._gradients()
        ratios = self.term_ratios()
        terms = [ratio for ratio in ratios if ratio and not self._is_made_up_for(ratio, _SAME_WEIGHT)]
        rows = sum(backward.rows for step in self._steps.values() for backward in step.passes)
        if rows != sum(backward.rows for backward in self._step.passes) and len(terms) == len(ratios):
            terms = []  # With a batch that grows, a whole loss that grows too is like a rate that is scaled.
        evidence = ""
        if gradients is not None:
            together, alone = gradients
            scale = float(together @ alone / (alone @ alone))
            is_parallel = bool(np.linalg.norm(together - scale * alone) < _ROUNDING * np.linalg.norm(together))
            if is_parallel and self._is_made_up_for(scale, _ROUNDING):
                return None
            gap = np.linalg.norm(together - alone) / np.linalg.norm(alone)
            size = f"{scale:.3g} times the gradient" if is_parallel else f"a gradient that is {gap:.0%} away from that"
            evidence = f"From the same weights and rows, {plural(workers, 'worker')} get {size} of one."
        elif not terms:
            return None
        first = first_of(self._steps)
        calls = takewhile(lambda call: call.payload != "gradients", first_of(self._observed.trainers).calls())
        gathers = [call for call in islice(calls, 100) if "gather" in call.text and "object" not in call.text]
        site = first.passes[-1].site
        if terms:
            evidence += f" A mean in the loss weighs {terms[0]:.3g} times as much on {workers} workers as on one."
            cause = "A factor for the number of workers is applied to a term that the averaging already gets right."
            fix = "loss = summed * dist.get_world_size() / global_count + own_mean  # scale only the sum"
        elif gathers:
            site = gathers[-1].site
            cause = "The loss uses gathered rows, and no gradient flows back through the gather."
            fix = "rows = torch.cat(torch.distributed.nn.all_gather(own))  # this one has a gradient"
        elif is_parallel:
            cause = "The loss is scaled by the number of workers, or is a sum that the ranks' average divides by it."
            fix = f"(loss * {1 / scale:.3g}).backward()  # write that factor with dist.get_world_size()"
        else:
            site, fix = source.line_of_the_loss(site), ""
            cause = "The cause is not known. A loss that compares or normalises the rows of a batch sees fewer of them."
        return Finding("gradient-scale", "warning", list(self._steps), site, evidence.strip(), cause, fix)

    def _own_share(self) -> float:
        """A loss scale, or a division by the number of passes, may stand between the backward pass and the update."""
        names = [name for name in self._step.used if name in self._step.local]
        local, used = _flat(self._step.local, names), _flat(self._step.used, names)
        return float(used @ local / (local @ local)) if local.any() else math.nan

    def _is_made_up_for(self, ratio: float, tolerance: float) -> bool:
        """Whether it is 1, by itself or together with the learning rate."""
        many, one = (step.updates[0].rates[0] if step.updates else 0.0 for step in (first_of(self._steps), self._step))
        return any(math.isclose(value, 1, rel_tol=tolerance) for value in (ratio, ratio * many / one if one else ratio))

    def _gradients(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Return both, if they have to be equal: with the same weights and rows, and no draws or BatchNorm."""
        first, step = first_of(self._steps), self._step
        names = [name for name in first.used if name in step.used]
        logs = [*self._observed.trainers.values(), self._alone]
        if not names or any(log.all(RandomDraw) for log in logs) or any(one.has_batch_norm for one in step.passes):
            return None
        many = joined([_rows(self._observed.trainers[rank], own) for rank, own in self._steps.items()])
        has_same_rows = len(many) and np.array_equal(np.sort(many), np.sort(_rows(self._alone, step)))
        has_same_weights = all(first.weights.get(name) == step.weights.get(name) for name in first.weights)
        gradients = _flat(first.used, names), _flat(step.used, names)
        is_usable = np.isfinite(gradients).all() and gradients[1].any()
        return gradients if has_same_rows and has_same_weights and is_usable else None


def _weigh(passes: list[tuple[float, BackwardPass]], index: int) -> tuple[float, float]:
    """Return one term's weight in the update, and its items for each row. Both are NaN if it is no mean."""
    terms = [(share, backward.terms[index], backward.rows) for share, backward in passes]
    if not all(term.items > 1 and rows for _, term, rows in terms):
        return math.nan, math.nan
    weight = sum(share * term.factor * term.items / term.count for share, term, _ in terms)
    return weight, fmean(term.items / rows for _, term, rows in terms)


def _rows(log: ProcessLog, step: TrainingStep) -> Ids:
    inputs = [given for own in log.history.steps[: len(step.passes)] for given in own]
    return joined([given.rows for given in inputs if given.rows is not None])


def _flat(sketches: Sketches, names: list[str]) -> np.ndarray:
    return np.array([sketches[name] for name in names]).ravel()
