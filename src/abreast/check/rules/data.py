"""same-data: ranks that train on the same rows."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from abreast.check import distances, rows, source
from abreast.check.findings import Checked, Finding, Level, RuleResult, Unchecked, at
from abreast.check.history import Epoch
from abreast.check.observations import EpochsByRank, Observations, first_of
from abreast.check.records import ModelInput, RandomDraw, SamplerCreated, Site, joined
from abreast.errors import name_ranks
from abreast.report.wording import plural

KIND = "same-data"
OWN_SPLITS = "Each rank draws its own split of the data."
SAME_SEED = "The batches are drawn at random, and every rank has the same seed."
_OWN_SHUFFLES = "Each rank shuffles the data in its own way, and then takes its part."
_MIN_CONSTANT_ROWS = 16
_MEASURES_TIME = r"(?i)perf_counter|monotonic|\btime\(\)|timeit|elapsed_time|profile|benchmark"
_SHARE = "share rows in an epoch, so others are left out"


def is_sliced(observed: Observations, loader: EpochsByRank) -> bool:
    """Return whether each rank takes its own part of a batch after the loader."""
    epochs = [epoch for own in loader.values() for epoch in own]
    if fed := sum(epoch.fed for epoch in epochs):
        return fed <= 0.75 * sum(epoch.loaded for epoch in epochs) and not _same_inputs(observed)
    return not _same_gradients(observed) and not observed.from_all_processes(RandomDraw)


def check(observed: Observations) -> Iterator[RuleResult]:
    for loader in observed.training_loaders:
        finding = _of_loader(observed, loader)
        if finding and is_sliced(observed, loader):
            finding = _of_inputs(observed)
        if finding := finding or _of_local_rank(loader):
            yield finding
    if observed.training_loaders:
        yield Checked(KIND, f"the rows from {plural(len(observed.training_loaders), 'loader')}")
    elif all(len(log.history.steps) > 1 for log in observed.trainers.values()):
        if finding := _of_inputs(observed):
            yield finding
        yield Checked(KIND, "the model's inputs, since no DataLoader feeds every rank")
    elif (step_count := len(observed.early_steps)) > 1:
        if _same_gradients(observed):
            evidence = f"Before any averaging, all ranks compute the same gradients in {step_count} steps."
            yield _unsplit(list(observed.trainers), first_of(observed.trainers).history.last_backward, evidence)
        yield Checked(KIND, "the ranks' own gradients, which show equal batches only")
    else:
        yield Unchecked(KIND, "it takes two steps")


def _of_loader(observed: Observations, loader: EpochsByRank) -> Finding | None:
    if _is_constant(first_of(loader)):
        return None
    draws = observed.loads_at_random
    (rank, (first, *_)), (_, (second, *_)), *_ = loader.items()
    if any(draw.loader_pass == first.start.number for draw in observed.ranks[rank].all(RandomDraw)):
        if len(first.indices()) and rows.shared(first.indices(), second.indices()) < len(loader):
            return None  # The sampler divides the rows. If they are made alike, that is same-randomness.
        if (
            not first.start.holds_samples
            and first.start.sampler
            and not rows.shared(first.contents(), second.contents())
        ):
            return None  # Each rank makes up its own rows, and an index means nothing.
    overlaps = {pair: _overlap(loader, *pair, draws=draws) for pair in combinations(loader, 2)}
    found = {pair: overlap for pair, overlap in overlaps.items() if overlap}
    if not found:
        return None
    pair, (level, evidence) = next(iter(found.items()))
    ranks = sorted({rank for both in found for rank in both})
    site, cause, fix = _explain(observed, loader, pair)
    follows = ("eval-leak",) if _SHARE in evidence else ()
    return Finding(KIND, level, ranks, site, f"Ranks {pair[0]} and {pair[1]} {evidence}", cause, fix, follows)


def _batch_digests(epochs: Sequence[Epoch]) -> list[int]:
    return [batch.digest for epoch in epochs[:8] for batch in epoch.used if batch.digest]


def _is_constant(epochs: Sequence[Epoch]) -> bool:
    """Recognise a benchmark's constant input, as opposed to a whole data set in one batch."""
    return len(set(_batch_digests(epochs))) == 1 and (epochs[0].taken > 1 or len(set(epochs[0].contents())) < 2)


def _overlap(loader: EpochsByRank, one: int, other: int, *, draws: bool) -> tuple[Level, str] | None:
    epoch, first, second = loader[one][0], _batch_digests(loader[one]), _batch_digests(loader[other])
    equal = sum(a == b for a, b in zip(first, second, strict=False))
    a, b, by_index = rows.comparable([epoch], [loader[other][0]], draws=draws)
    common, fewest = rows.shared(a, b), min(len(a), len(b))
    count = f": {common:,} of the {fewest:,} that were seen in the first epoch." if common else "."
    has_equal_batches = len(set(first)) > 1 and equal >= 0.9 * min(len(first), len(second))
    if has_equal_batches or (fewest > len(loader) and not rows.repeats(a) and (a[:fewest] == b[:fewest]).all()):
        return "error", f"train on the same rows in the same order{count}"
    if epoch.start.sampler and epoch.start.sampler.replaces:
        return None
    # Duplicates in the data, and sampling with replacement, also repeat rows within a rank.
    chance = 3 * (rows.repeats(a) + rows.repeats(b))
    if common > max(chance, len(loader)) and (common == len(a) == len(b) or (by_index and _reads_everything(epoch))):
        return "warning", f"each train on all rows in an epoch, in different orders{count}"
    sampler = epoch.start.sampler
    if by_index and all(own[0].is_whole for own in loader.values()) and sampler and sampler.settings:
        drawn = joined([own[0].indices() for own in loader.values()])
        # A sampler that only pads, even with whole batches, leaves nothing out.
        leaves_out = len(drawn) - rows.repeats(drawn) < min(len(drawn), epoch.start.length or 0)
        is_fault = common > chance and leaves_out and rows.repeats(drawn) >= len(loader)
    else:
        padding = len(loader) * (epoch.batches[0].size if epoch.taken > 4 * len(loader) else 1)
        is_fault = common > chance + padding and (by_index or common > fewest / 10)
    return ("error", f"{_SHARE}{count}") if is_fault else None


def _reads_everything(epoch: Epoch) -> bool:
    start = epoch.start
    is_undivided = start.sampler is not None and "rank" not in start.sampler.settings
    return is_undivided and ((start.batches or 0) + 1) * epoch.batches[0].size > (start.length or 0)


def _explain(observed: Observations, loader: EpochsByRank, pair: tuple[int, int]) -> tuple[Site, str, str]:
    """Return the line, the cause and the fix for two ranks whose loaders give the same rows."""
    first, second = (loader[rank][0] for rank in pair)
    log, start, other = observed.ranks[pair[0]], first.start, second.start
    if start.sampler is None or other.sampler is None:
        fix = "yield from itertools.islice(samples, dist.get_rank(), None, dist.get_world_size())"
        return start.loader, "The stream is not split among the ranks.", fix
    settings, site = start.sampler.settings, start.sampler.created_at or start.loader
    if "rank" not in settings:
        fix = "loader = DataLoader(dataset, batch_size, sampler=DistributedSampler(dataset))"
        used = {epoch.start.sampler.created_at for epoch in log.history.epochs.values() if epoch.start.sampler}
        if unused := [sampler.site for sampler in log.all(SamplerCreated) if sampler.site not in used]:
            cause = f"A DistributedSampler is made at {at(unused[0])}, but not passed to the loader."
            return start.loader, cause, "loader = DataLoader(dataset, batch_size, sampler=sampler)"
        if start.subset != other.subset:
            return start.subset_site, "The ranks' subsets overlap.", "shard = Subset(data, range(rank, n, world))"
        return start.loader, f"No sampler divides the data: the loader has a {start.sampler.name}.", fix
    fix = "sampler = DistributedSampler(dataset, seed=0)  # it finds the rank by itself"
    if settings["rank"] == other.sampler.settings.get("rank"):
        cause = f"Both samplers were given rank={settings['rank']}, as happens with a local rank on several hosts."
        return site, cause, fix
    for name, remedy in (("seed", fix), ("epoch", "sampler.set_epoch(epoch)  # the same number on every rank")):
        if settings.get(name) != other.sampler.settings.get(name):
            return site, f"The sampler's {name} differs by rank, so each takes its share of another shuffle.", remedy
    if start.subset != other.subset:
        return start.subset_site, OWN_SPLITS, "random_split(data, lengths, torch.Generator().manual_seed(0))"
    return site, "The ranks' samplers do not divide one order among them.", fix


def _of_local_rank(loader: EpochsByRank) -> Finding | None:
    """This mistake is read from the source, since it has no effect on one host."""
    sampler = first_of(loader)[0].start.sampler
    if sampler is None or not source.gives_local_rank(sampler.created_at):
        return None
    evidence, cause = "The sampler is given the local rank.", "On several hosts, each would train on the same rows."
    fix = "sampler = DistributedSampler(dataset)"
    return Finding(KIND, "note", list(loader), sampler.created_at, evidence, cause, fix)


def _same_inputs(observed: Observations) -> list[int]:
    """Return the ranks whose models get the same inputs as another's, step for step."""
    steps = {rank: [_digests(step) for step in log.history.steps] for rank, log in observed.trainers.items()}
    pairs = [(a, b, list(zip(steps[a], steps[b], strict=False))) for a, b in combinations(steps, 2)]
    return sorted({r for a, b, both in pairs if sum(x == y for x, y in both) > 0.9 * len(both) for r in (a, b)})


def _digests(step: Sequence[ModelInput]) -> tuple[int, ...]:
    return tuple(model_input.digest for model_input in step)


def _same_gradients(observed: Observations) -> bool:
    steps = observed.early_steps
    if any(call.phase == "backward" for by_rank in steps[:2] for step in by_rank.values() for call in step.calls):
        return False  # A hook may have averaged them before they were seen.
    gradients = [{rank: step.local for rank, step in by_rank.items()} for by_rank in steps]
    spreads = (distances.spread(distances.of(name, own)) for own in gradients for name in first_of(own))
    return bool(steps) and not any(spreads)


def _of_inputs(observed: Observations) -> Finding | None:
    first = first_of(observed.trainers).history
    site = first.steps[0][0].site if first.steps else None
    if len({_digests(step) for step in first.steps}) < 2:
        return _of_constant_input(observed, site)
    if ranks := _same_inputs(observed):
        evidence = f"The model gets the same inputs on {name_ranks(ranks)} in each of {len(first.steps)} passes."
        draws = [draw for draw in observed.ranks[ranks[0]].all(RandomDraw) if draw.where == "loop"]
        if len(draws) > 1 and any(draw.states == draws[0].states for draw in observed.ranks[ranks[1]].all(RandomDraw)):
            return Finding(KIND, "error", ranks, draws[0].site, evidence, SAME_SEED, "torch.manual_seed(seed + rank)")
        return _unsplit(ranks, site, evidence)
    for one, other in combinations(observed.trainers, 2):
        for key in first.trained:
            histories = (observed.trainers[rank].history for rank in (one, other))
            a, b = (rows.first_epoch(joined(history.trained.get(key, []))) for history in histories)
            common, fewest = rows.shared(a, b), min(len(a), len(b))
            # Rows that are drawn with replacement repeat long before so many are shared.
            batches = fewest / len(first.trained[key][0])
            if batches >= 2 and common >= max((0.35 if batches >= 3 else 0.9) * fewest, 16):
                evidence = f"Ranks {one} and {other} share {common:,} of the {fewest:,} rows of their first epochs."
                is_all = common > 0.8 * fewest
                cause = "The data is not divided: each rank shuffles all of it." if is_all else _OWN_SHUFFLES
                fix = "order = torch.randperm(n, generator=torch.Generator().manual_seed(epoch))[rank::world]"
                level: Level = "warning" if is_all else "error"
                return Finding(KIND, level, [one, other], key[0], evidence, cause, fix, follows=("eval-leak",))
    return None


def _of_constant_input(observed: Observations, site: Site) -> Finding | None:
    """A benchmark has one too. It reads a clock, or makes do with a few rows."""
    inputs = first_of(observed.trainers).history.steps[:1]
    count = max((len(set(given.rows)) for step in inputs for given in step if given.rows is not None), default=0)
    if count < _MIN_CONSTANT_ROWS or source.mentions(site, _MEASURES_TIME) or not (ranks := _same_inputs(observed)):
        return None
    evidence = f"In every step, the model gets the same {count:,} rows on {name_ranks(ranks)}."
    return _unsplit(ranks, site, evidence)._replace(level="warning")


def _unsplit(ranks: Sequence[int], site: Site, evidence: str) -> Finding:
    cause = "The data is not divided among the ranks."
    return Finding(KIND, "error", ranks, site, evidence, cause, "x, y = x[rank::world], y[rank::world]")
