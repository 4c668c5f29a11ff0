"""eval-leak and padded-eval: what the ranks evaluate."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations

import numpy as np

from abreast.check.epochs import Epoch, joined
from abreast.check.evidence import Evidence
from abreast.check.findings import Checked, Finding, Unchecked, Verdict
from abreast.check.judges import rows
from abreast.check.judges.data import OWN_SPLITS, loads_at_random, training_loaders
from abreast.check.records import Ids, Site
from abreast.report.wording import plural

_FEWEST_LEAKED = 3
_FIX = "random_split(data, lengths, torch.Generator().manual_seed(0))  # one seed for all ranks"


def judge(evidence: Evidence) -> Iterator[Verdict]:
    evaluations = {rank: trace.diet.by_line(training=False) for rank, trace in evidence.trainers.items()}
    by_inputs = any(trace.diet.evaluated and trace.diet.trained for trace in evidence.trainers.values())
    by_loaders = any(evaluations.values()) and training_loaders(evidence)
    yield from filter(None, [_leak_in_loaders(evidence, evaluations) or _leak_in_inputs(evidence)])
    if by_loaders or by_inputs:
        yield Checked("eval-leak", "the rows from the loaders" if by_loaders else "the model's inputs")
    else:
        yield Unchecked("eval-leak", "no evaluation was seen")

    lines = [site for site in next(iter(evaluations.values())) if all(site in own for own in evaluations.values())]
    firsts = [[own[site][0] for own in evaluations.values()] for site in lines]
    whole = [epochs for epochs in firsts if all(epoch.is_whole for epoch in epochs)]
    yield from filter(None, (_padding(list(evaluations), epochs) for epochs in whole))
    if whole:
        yield Checked("padded-eval", plural(len(whole), "evaluation"))
    else:
        yield Unchecked("padded-eval", "no evaluation over a DataLoader on every rank was seen to its end")


def _leak_in_loaders(evidence: Evidence, evaluations: Mapping[int, Mapping[Site, Sequence[Epoch]]]) -> Finding | None:
    draws = loads_at_random(evidence)
    for training in training_loaders(evidence):
        for tester, trainer in permutations(training, 2):
            for epochs in evaluations[tester].values():
                # A later fold trains on what an earlier one has evaluated.
                own, theirs = (
                    [e for e in training[rank] if e.opened.subset == training[rank][0].opened.subset]
                    for rank in (tester, trainer)
                )
                tested, trained, by_index = rows.comparable(epochs[:1], theirs, draws=draws)
                known = joined([epoch.indices() if by_index else epoch.contents() for epoch in own])
                opened = epochs[0].opened
                if opened.subset == own[0].opened.subset and opened.source == own[0].opened.source:
                    continue  # It evaluates the training set on purpose.
                if words := _leak(tester, trainer, tested, trained, known):
                    return Finding(
                        "eval-leak",
                        "error",
                        [tester, trainer],
                        opened.subset_made or opened.loader,
                        words,
                        OWN_SPLITS,
                        _FIX,
                    )
    return None


def _leak_in_inputs(evidence: Evidence) -> Finding | None:
    trained = {
        rank: joined([part for own in trace.diet.trained.values() for part in own])
        for rank, trace in evidence.trainers.items()
    }
    for tester, trainer in permutations(trained, 2):
        for (site, _), parts in evidence.trainers[tester].diet.evaluated.items():
            if words := _leak(tester, trainer, joined(parts), trained[trainer], trained[tester]):
                return Finding("eval-leak", "error", [tester, trainer], site, words, OWN_SPLITS, _FIX)
    return None


def _leak(tester: int, trainer: int, tested: Ids, trained: Ids, own: Ids) -> str | None:
    """A rank that evaluates training data on purpose also meets the rows that it has trained on itself."""
    leaked, distinct = rows.shared(tested, trained), len(np.unique(tested))
    if leaked < _FEWEST_LEAKED or rows.shared(tested, own) > leaked / 20 or (leaked < 8 and leaked < distinct / 10):
        return None
    return f"Of {distinct:,} rows that rank {tester} holds out and evaluates, rank {trainer} trains on {leaked:,}."


def _padding(ranks: list[int], epochs: Sequence[Epoch]) -> Finding | None:
    opened = epochs[0].opened
    drawn = joined([epoch.indices() for epoch in epochs])
    extra = rows.repeats(drawn)
    is_one_set = len({(epoch.opened.source, epoch.opened.subset) for epoch in epochs}) == 1
    if not is_one_set or len(drawn) - extra != opened.length or not 0 < extra < len(drawn) - len(epochs[0].indices()):
        return None
    words = f"The ranks evaluate {len(drawn):,} rows of a set of {opened.length:,}: {plural(extra, 'row')} twice."
    cause = "The sampler pads the set to divide it evenly, which skews the metric unless those results are dropped."
    fix = "loader = DataLoader(Subset(data, range(rank, len(data), world)), batch_size)"
    return Finding(
        "padded-eval", "note", ranks, (opened.sampler and opened.sampler.made) or opened.loader, words, cause, fix
    )
