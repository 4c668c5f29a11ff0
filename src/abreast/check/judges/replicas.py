"""replicas-diverge: follows the ranks' weights from round to round."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from abreast.check.evidence import Evidence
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


def judge(evidence: Evidence) -> Iterator[Verdict]:
    if lonely := _lone_updates(evidence):
        yield lonely
        return
    inquiry, onset, previous = Inquiry(evidence), None, None
    steps, longest_healed, healed_at, compared = 0, 0, None, set[str]()
    racing = None
    for step, rounds in enumerate(evidence.rounds()):
        weights = {rank: one.weights for rank, one in rounds.items()}
        apart = _apart(weights)
        compared |= set.intersection(*map(set, weights.values()))
        if (
            onset is not None
            and (seen := set(onset.names) & set(next(iter(weights.values()))))
            and not seen & set(apart)
        ):
            if onset.step:
                longest_healed, healed_at = max(longest_healed, step - onset.step), _site_of_averaging(previous)
            onset = None
        if apart and (onset is None or not onset.is_trained_on):
            new = [name for name in apart if onset is None or name not in onset.names]
            onset = (new and _begin(step, new, weights, inquiry.explain(new, previous, rounds))) or onset
        if onset is not None:
            onset.is_trained_on |= not step or any(name in one.local for one in rounds.values() for name in onset.names)
        racing = racing or unawaited(rounds, step)
        previous, steps = rounds, step + 1
    last = {rank: found[-1].weights for rank, one in evidence.trainers.items() if (found := one.all(LastWeights))}
    if onset is not None and len(last) > 1 and set(onset.names) & set(next(iter(last.values()))):
        if set(onset.names).isdisjoint(_apart(last)) and onset.step and _site_of_averaging(previous):
            longest_healed, healed_at, onset = (
                max(longest_healed, steps - onset.step),
                _site_of_averaging(previous),
                None,
            )
    elif onset is None and previous is not None and steps == 1:
        after = {rank: one.after for rank, one in previous.items()}
        onset = _begin(1, apart, after, inquiry.explain(apart, previous, None)) if (apart := _apart(after)) else None
        onset = onset and _Onset(**vars(onset) | {"is_trained_on": True})

    if onset is not None and onset.is_trained_on and not (longest_healed and _may_heal(onset, steps, longest_healed)):
        yield _finding(onset, steps, len(compared))
    elif racing:
        yield racing
    elif longest_healed:
        evidence_text = (
            f"The ranks' weights drift apart for up to {plural(longest_healed, 'step')}, and then agree again."
        )
        cause = "That is right for local SGD, which averages weights from time to time."
        yield Finding(KIND, "note", list(evidence.trainers), healed_at, evidence_text, cause, "")
    if compared:
        yield Checked(KIND, f"{plural(len(compared), 'parameter')} over {plural(steps, 'step')}")
    elif not any(KIND in one.kinds for one in evidence.everyones(Unseen)):
        yield Unchecked(KIND, "no parameter was seen on every rank for a whole step")


def _may_heal(onset: _Onset, steps: int, longest_healed: int) -> bool:
    return steps - onset.step <= 2 * longest_healed + 2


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
    firsts = {
        rank: [one for one, _ in zip(trace.rounds(), range(3), strict=False)]
        for rank, trace in evidence.trainers.items()
    }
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
