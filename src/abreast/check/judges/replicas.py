"""replicas-diverge: follows the ranks' weights from round to round."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

from abreast.check.evidence import Evidence, Trace
from abreast.check.findings import Checked, Finding, Unchecked, Verdict
from abreast.check.judges import distances
from abreast.check.judges.divergence import Cause, Inquiry, Rounds, unawaited
from abreast.check.records import LastWeights, Site, Sketches, Unseen
from abreast.errors import name_ranks
from abreast.report.wording import plural, some

KIND = "replicas-diverge"
_ROUNDING = 4e-6
"""Of a tensor's size, in float32 and through a sketch."""


@dataclass
class _Onset:
    step: int
    names: list[str]
    cause: Cause
    ranks: list[int]
    share: float
    is_trained_on: bool = False
    """A rank may well load other weights into a model whose training is over."""


class _History:
    """Takes the rounds in order, and keeps only the divergence that has not healed."""

    def __init__(self, evidence: Evidence) -> None:
        self.onset: _Onset | None = None
        self.steps = self.longest_healed = 0
        self.healed_at: Site = None
        self.sent_at: Site = None
        """Where weights themselves go into a collective."""
        self.compared: set[str] = set()
        self.race: Finding | None = None
        self._inquiry = Inquiry(evidence)
        self._previous: Rounds | None = None

    def take(self, rounds: Rounds) -> None:
        weights = {rank: one.weights for rank, one in rounds.items()}
        apart = _apart(weights)
        self.compared |= set.intersection(*map(set, weights.values()))
        self._heal(weights, apart)
        if self.onset is None or not self.onset.is_trained_on:
            new = [name for name in apart if self.onset is None or name not in self.onset.names]
            self.onset = (
                _begin(self.steps, new, weights, self._inquiry.explain(new, self._previous, rounds)) or self.onset
            )
        if (onset := self.onset) is not None:
            onset.is_trained_on |= not onset.step or any(one.local.keys() & onset.names for one in rounds.values())
        self.sent_at = self.sent_at or next(
            (c.site for one in rounds.values() for c in one.calls if c.on == "weights"), None
        )
        self.race = self.race or unawaited(rounds, self.steps)
        self._previous = rounds
        self.steps += 1

    def end(self, last: Mapping[int, Sketches]) -> None:
        """What comes after the last step may heal, but is no divergence: one rank may load a model to test it."""
        if self.onset is None and self._previous is not None:
            after = {rank: one.after for rank, one in self._previous.items()}
            apart = _apart(after)
            self.onset = _begin(self.steps, apart, after, self._inquiry.explain(apart, self._previous, None))
            if self.onset is not None:
                self.onset.is_trained_on = True
        if len(last) > 1 and _site_of_averaging(self._previous):
            self._heal(last, _apart(last))

    def _heal(self, weights: Mapping[int, Sketches], apart: list[str]) -> None:
        if self.onset is None or not (seen := next(iter(weights.values())).keys() & self.onset.names):
            return
        if seen.isdisjoint(apart):
            if self.onset.step:
                self.longest_healed = max(self.longest_healed, self.steps - self.onset.step)
                self.healed_at = _site_of_averaging(self._previous) or self.healed_at
            self.onset = None

    @property
    def lasting(self) -> _Onset | None:
        """Unless it is like those that have healed."""
        onset = self.onset
        may_heal = onset and self.longest_healed and self.steps - onset.step <= 2 * self.longest_healed + 2
        return onset if onset and onset.is_trained_on and not may_heal else None


def judge(evidence: Evidence) -> Iterator[Verdict]:
    history = _History(evidence)
    for rounds in evidence.rounds():
        history.take(rounds)
    history.end({rank: found[-1].weights for rank, one in evidence.trainers.items() if (found := one.all(LastWeights))})
    if lonely := _lone_updates(evidence):
        yield lonely
    elif history.lasting and history.lasting.step and history.sent_at and _step_counts_differ(evidence):
        yield Unchecked(KIND, "the ranks make different numbers of steps between averages of their weights")
        return
    elif history.lasting:
        yield _finding(history.lasting, history.steps, len(history.compared))
    elif history.race:
        yield history.race
    elif history.longest_healed:
        words = f"The ranks' weights drift apart for up to {plural(history.longest_healed, 'step')}, and then agree."
        cause = "That is right for local SGD, which averages weights from time to time."
        yield Finding(KIND, "note", list(evidence.trainers), history.healed_at, words, cause, "")
    if history.compared:
        yield Checked(KIND, f"{plural(len(history.compared), 'parameter')} over {plural(history.steps, 'step')}")
    elif not any(KIND in one.kinds for one in evidence.everyones(Unseen)):
        yield Unchecked(KIND, "no parameter was seen on every rank for a whole step")


def _step_counts_differ(evidence: Evidence) -> bool:
    def steps_to_first(trace: Trace) -> int | None:
        return next(
            (n for n, one in enumerate(trace.rounds()) if any(call.on == "weights" for call in one.calls)), None
        )

    return len(set(map(steps_to_first, evidence.trainers.values()))) > 1


def _apart(weights: Mapping[int, Sketches]) -> list[str]:
    first, *rest = weights.values()
    if all(other == first for other in rest):
        return []
    return [name for name in first if _share(distances.of(name, weights)) > _ROUNDING]


def _share(by_rank: Mapping[int, distances.Sketch]) -> float:
    spread = distances.spread(by_rank)
    return spread and spread / (distances.total_size(by_rank.values()) / len(by_rank) ** 0.5 or 1)


def _begin(step: int, names: list[str], weights: Mapping[int, Sketches], cause: Cause | None) -> _Onset | None:
    if cause is None:
        return None
    by_rank = distances.of(cause.name, weights)
    first, own = next(iter(by_rank.items()))
    ranks = [first, *(rank for rank, sketch in by_rank.items() if distances.distance(own, sketch))]
    return _Onset(step, [cause.name, *(name for name in names if name != cause.name)], cause, ranks, _share(by_rank))


def _site_of_averaging(rounds: Rounds | None) -> Site:
    calls = [call for one in (rounds or {}).values() for call in one.calls if call.on]
    return calls[-1].site if calls else None


def _finding(onset: _Onset, steps: int, compared: int) -> Finding:
    when = f"After step {onset.step}" if onset.step else "Before the first step"
    others = f" So do {some(onset.names[1:], 3)}, of {compared} parameters." if onset.names[1:] else ""
    still = f" They still differ at step {steps}." if steps > onset.step + 1 else ""
    words = (
        f"{when}, {onset.names[0]} differs between rank {onset.ranks[0]} and {name_ranks(onset.ranks[1:])}, "
        f"by about {onset.share:.1e} of its size.{others}{still}"
    )
    return Finding(KIND, "error", onset.ranks, onset.cause.site, words, onset.cause.text, onset.cause.fix)


def _lone_updates(evidence: Evidence) -> Finding | None:
    """A rank whose weights never change has no second round to compare."""
    firsts = {rank: list(islice(trace.rounds(), 3)) for rank, trace in evidence.trainers.items()}
    moving = [rank for rank, rounds in firsts.items() if len(rounds) == 3]
    stuck = [rank for rank, rounds in firsts.items() if len(rounds) < 2 and moving]
    stuck = [
        rank
        for rank in stuck
        if evidence.trainers[rank].diet.passes > sum(len(one.passes) for one in firsts[moving[0]])
    ]
    if not stuck or any(call.in_join for trace in evidence.trainers.values() for call in trace.calls()):
        return None
    first = firsts[moving[0]][0]
    words = f"The weights change on {name_ranks(moving)}, and never on {name_ranks(stuck)}."
    site = first.updates[0].site if first.updates else first.passes[-1].site
    cause = "Only some ranks make the update."
    return Finding(KIND, "error", sorted([*moving, *stuck]), site, words, cause, "optimizer.step()  # on every rank")
