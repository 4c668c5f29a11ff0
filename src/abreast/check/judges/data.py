"""same-data: ranks that train on the same rows."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations

from abreast.check import source
from abreast.check.epochs import Epoch, joined
from abreast.check.evidence import Evidence
from abreast.check.findings import Checked, Finding, Level, Unchecked, Verdict, at
from abreast.check.judges import distances, rows
from abreast.check.records import Draw, Input, SamplerMade, Site
from abreast.errors import name_ranks
from abreast.report.wording import plural

KIND = "same-data"
OWN_SPLITS = "Each rank draws its own split of the data."
OWN_SHUFFLES = "Each rank shuffles the data in its own way, and then takes its part."
_SHARE = "share rows in an epoch, so others are left out"
SAME_SEED = "The batches are drawn at random, and every rank has the same seed."

Groups = Mapping[int, Sequence[Epoch]]


def training_loaders(evidence: Evidence) -> list[Groups]:
    """For each line at which every rank trains from a loader."""
    by_rank = {rank: trace.diet.by_line(training=True) for rank, trace in evidence.trainers.items()}
    lines = [site for site in next(iter(by_rank.values()), {}) if all(site in own for own in by_rank.values())]
    return [{rank: own[site] for rank, own in by_rank.items()} for site in lines]


def is_sliced(evidence: Evidence, groups: Groups) -> bool:
    """Whether each rank takes its own part of a batch after the loader."""
    epochs = [epoch for own in groups.values() for epoch in own]
    if fed := sum(epoch.fed for epoch in epochs):
        return fed <= 0.75 * sum(epoch.loaded for epoch in epochs) and not _same_inputs(evidence)
    return not _same_gradients(evidence) and not evidence.everyones(Draw)


def loads_at_random(evidence: Evidence) -> bool:
    return any(draw.where == "fetch" for draw in evidence.everyones(Draw))


def judge(evidence: Evidence) -> Iterator[Verdict]:
    loaders = training_loaders(evidence)
    for groups in loaders:
        finding = _of_loader(evidence, groups)
        finding = _of_inputs(evidence) if finding and is_sliced(evidence, groups) else finding
        yield from filter(None, [finding or _of_local_rank(groups)])
    if loaders:
        yield Checked(KIND, f"the rows from {plural(len(loaders), 'loader')}")
    elif all(len(trace.diet.steps) > 1 for trace in evidence.trainers.values()):
        yield from filter(None, [_of_inputs(evidence)])
        yield Checked(KIND, "the model's inputs, since no DataLoader feeds every rank")
    elif len(evidence.early_rounds) > 1:
        if _same_gradients(evidence):
            words = f"Before any averaging, all ranks compute the same gradients in {len(evidence.early_rounds)} steps."
            yield _unsplit(list(evidence.trainers), next(iter(evidence.trainers.values())).diet.last_backward, words)
        yield Checked(KIND, "the ranks' own gradients, which show equal batches only")
    else:
        yield Unchecked(KIND, "it takes two steps")


def _of_loader(evidence: Evidence, groups: Groups) -> Finding | None:
    if _is_constant(next(iter(groups.values()))):
        return None
    draws = loads_at_random(evidence)
    found = {pair: one for pair in combinations(groups, 2) if (one := _overlap(groups, *pair, draws=draws))}
    if not found:
        return None
    pair, (level, words) = next(iter(found.items()))
    ranks = sorted({rank for both in found for rank in both})
    site, words, cause, fix = _with_cause(evidence, groups, pair, f"Ranks {pair[0]} and {pair[1]} {words}")
    return Finding(KIND, level, ranks, site, words, cause, fix, ("eval-leak",) * (_SHARE in words))


def _batch_digests(epochs: Sequence[Epoch]) -> list[int]:
    return [batch.digest for epoch in epochs[:8] for batch in epoch.used if batch.digest]


def _is_constant(epochs: Sequence[Epoch]) -> bool:
    """A benchmark's input, unlike a whole data set in one batch."""
    return len(set(_batch_digests(epochs))) == 1 and (epochs[0].taken > 1 or len(set(epochs[0].contents())) < 2)


def _overlap(groups: Groups, one: int, other: int, *, draws: bool) -> tuple[Level, str] | None:
    epoch, first, second = groups[one][0], _batch_digests(groups[one]), _batch_digests(groups[other])
    equal = sum(a == b for a, b in zip(first, second, strict=False))
    a, b, by_index = rows.comparable([epoch], [groups[other][0]], draws=draws)
    common, fewest = rows.shared(a, b), min(len(a), len(b))
    count = f": {common:,} of the {fewest:,} that were seen in the first epoch." if common else "."
    has_equal_batches = len(set(first)) > 1 and equal >= 0.9 * min(len(first), len(second))
    if has_equal_batches or (fewest > len(groups) and not rows.repeats(a) and (a[:fewest] == b[:fewest]).all()):
        return "error", f"train on the same rows in the same order{count}"
    if epoch.opened.sampler and epoch.opened.sampler.replaces:
        return None
    # Duplicates in the data, and sampling with replacement, also repeat rows within a rank.
    chance = 3 * (rows.repeats(a) + rows.repeats(b))
    if common > max(chance, len(groups)) and (common == len(a) == len(b) or (by_index and _reads_everything(epoch))):
        return "warning", f"each train on all rows in an epoch, in different orders{count}"
    if (
        by_index
        and all(own[0].is_whole for own in groups.values())
        and epoch.opened.sampler
        and epoch.opened.sampler.facts
    ):
        drawn = joined([own[0].indices() for own in groups.values()])
        # A sampler that only pads, even with whole batches, leaves nothing out.
        is_fault = (
            common > chance
            and len(drawn) - rows.repeats(drawn) < min(len(drawn), epoch.opened.length or 0)
            and rows.repeats(drawn) >= len(groups)
        )
    else:
        padding = len(groups) * (epoch.batches[0].count if epoch.taken > 4 * len(groups) else 1)
        is_fault = common > chance + padding and (by_index or common > fewest / 10)
    return ("error", f"{_SHARE}{count}") if is_fault else None


def _reads_everything(epoch: Epoch) -> bool:
    opened = epoch.opened
    is_undivided = opened.sampler is not None and "rank" not in opened.sampler.facts
    return is_undivided and ((opened.batches or 0) + 1) * epoch.batches[0].count > (opened.length or 0)


def _with_cause(evidence: Evidence, groups: Groups, pair: tuple[int, int], words: str) -> tuple[Site, str, str, str]:
    opened, other = (groups[rank][0].opened for rank in pair)
    one, two = (groups[rank][0] for rank in pair)
    drawn = [draw for draw in evidence.ranks[pair[0]].all(Draw) if draw.loader_pass == opened.number]
    if drawn and len(one.indices()) and rows.shared(one.indices(), two.indices()) < len(groups):
        return drawn[0].site or opened.loader, words, SAME_SEED, "torch.manual_seed(seed + rank)"
    if opened.sampler is None or other.sampler is None:
        fix = "yield from itertools.islice(samples, dist.get_rank(), None, dist.get_world_size())"
        return opened.loader, words, "The stream is not split among the ranks.", fix
    facts, made = opened.sampler.facts, opened.sampler.made or opened.loader
    if "rank" not in facts:
        fix = "loader = DataLoader(dataset, batch_size, sampler=DistributedSampler(dataset))"
        used = {e.opened.sampler.made for e in evidence.ranks[pair[0]].diet.epochs.values() if e.opened.sampler}
        if unused := [one.site for one in evidence.ranks[pair[0]].all(SamplerMade) if one.site not in used]:
            cause = f"A DistributedSampler is made at {at(unused[0])}, but not passed to the loader."
            return opened.loader, words, cause, "loader = DataLoader(dataset, batch_size, sampler=sampler)"
        if opened.subset != other.subset:
            return (
                opened.subset_made,
                words,
                "The ranks' subsets overlap.",
                "shard = Subset(data, range(rank, n, world))",
            )
        return opened.loader, words, f"No sampler divides the data: the loader has a {opened.sampler.name}.", fix
    fix = "sampler = DistributedSampler(dataset, seed=0)  # it finds the rank by itself"
    if facts["rank"] == other.sampler.facts.get("rank"):
        cause = f"Both samplers were given rank={facts['rank']}, as happens with a local rank on several hosts."
        return made, words, cause, fix
    for name, remedy in (("seed", fix), ("epoch", "sampler.set_epoch(epoch)  # the same number on every rank")):
        if facts.get(name) != other.sampler.facts.get(name):
            cause = f"The sampler's {name} differs by rank, so each takes its share of another shuffle."
            return made, words, cause, remedy
    if opened.subset != other.subset:
        return opened.subset_made, words, OWN_SPLITS, "random_split(data, lengths, torch.Generator().manual_seed(0))"
    return made, words, "The ranks' samplers do not divide one order among them.", fix


def _of_local_rank(groups: Groups) -> Finding | None:
    """On one host, nothing can be observed of it."""
    sampler = next(iter(groups.values()))[0].opened.sampler
    if sampler is None or not source.gives_local_rank(sampler.made):
        return None
    words, cause = "The sampler is given the local rank.", "On several hosts, each would train on the same rows."
    return Finding(KIND, "note", list(groups), sampler.made, words, cause, "sampler = DistributedSampler(dataset)")


def _same_inputs(evidence: Evidence) -> list[int]:
    """The ranks whose models get the same inputs as another's, step for step."""
    steps = {rank: [_digests(step) for step in trace.diet.steps] for rank, trace in evidence.trainers.items()}
    pairs = [(a, b, list(zip(steps[a], steps[b], strict=False))) for a, b in combinations(steps, 2)]
    return sorted({r for a, b, both in pairs if sum(x == y for x, y in both) > 0.9 * len(both) for r in (a, b)})


def _digests(step: Sequence[Input]) -> tuple[int, ...]:
    return tuple(one.digest for one in step)


def _same_gradients(evidence: Evidence) -> bool:
    rounds = evidence.early_rounds
    if any(call.phase == "backward" for by_rank in rounds[:2] for one in by_rank.values() for call in one.calls):
        return False  # A hook may have averaged them before they were seen.
    owns = [{rank: one.local for rank, one in by_rank.items()} for by_rank in rounds]
    return bool(rounds) and all(
        not distances.spread(distances.of(name, own)) for own in owns for name in next(iter(own.values()))
    )


def _of_inputs(evidence: Evidence) -> Finding | None:
    first = next(iter(evidence.trainers.values())).diet
    if len({_digests(step) for step in first.steps}) < 2:  # A benchmark's constant input.
        return None
    site = first.steps[0][0].site
    if ranks := _same_inputs(evidence):
        words = f"The model gets the same inputs on {name_ranks(ranks)} in each of {len(first.steps)} passes."
        draws = [draw for draw in evidence.ranks[ranks[0]].all(Draw) if draw.where == "loop"]
        if len(draws) > 1 and any(draw.states == draws[0].states for draw in evidence.ranks[ranks[1]].all(Draw)):
            return Finding(KIND, "error", ranks, draws[0].site, words, SAME_SEED, "torch.manual_seed(seed + rank)")
        return _unsplit(ranks, site, words)
    for one, other in combinations(evidence.trainers, 2):
        for key in first.trained:
            a, b = (
                rows.first_epoch(joined(evidence.trainers[rank].diet.trained.get(key, []))) for rank in (one, other)
            )
            common, fewest = rows.shared(a, b), min(len(a), len(b))
            # Rows that are drawn with replacement repeat long before so many are shared.
            batches = fewest / len(first.trained[key][0])
            if batches >= 2 and common >= max((0.35 if batches >= 3 else 0.9) * fewest, 16):
                words = f"Ranks {one} and {other} share {common:,} of the {fewest:,} rows of their first epochs."
                is_all = common > 0.8 * fewest
                cause = "The data is not divided: each rank shuffles all of it." if is_all else OWN_SHUFFLES
                fix = "order = torch.randperm(n, generator=torch.Generator().manual_seed(epoch))[rank::world]"
                return Finding(
                    KIND, "warning" if is_all else "error", [one, other], key[0], words, cause, fix, ("eval-leak",)
                )
    return None


def _unsplit(ranks: Sequence[int], site: Site, words: str) -> Finding:
    cause = "The data is not divided among the ranks."
    return Finding(KIND, "error", ranks, site, words, cause, "x, y = x[rank::world], y[rank::world]")
