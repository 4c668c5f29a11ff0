"""collective-mismatch: ranks that do not make the same collectives."""

import ast
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, islice, zip_longest

from abreast.check import source
from abreast.check.findings import Checked, Finding, RuleResult, at
from abreast.check.history import Epoch
from abreast.check.observations import Observations, first_of
from abreast.check.records import LEAVING, Collective
from abreast.errors import name_ranks
from abreast.report.wording import plural

KIND = "collective-mismatch"
# The launcher uses these words for a job that failed with no rank at fault by itself.
_OUT_OF_STEP = re.compile(
    r"disagree on|out of step|while others still needed|ended while rank|left the run early|hangs: .* for each other"
)
_SIDE = re.compile(r"^  ranks? (\d+)[^:]*: (.*?) (?:at |\()([^(]+?):(\d+)(?:\)|,.*)?$", re.MULTILINE)
_FINISHED = re.compile(r"^  rank.*: (finished|ended|past the end)", re.MULTILINE)
_JOIN = "with model.join():  # around the loop, or give every rank as many batches"

CallsByRank = Mapping[int, Collective | None]


def check(observed: Observations) -> Iterator[RuleResult]:
    headline = observed.ending.report.partition("\n")[0]
    has_failed, hangs = bool(_OUT_OF_STEP.search(headline)), "hangs" in headline
    sides = None
    for group in {(), *(call.group for log in observed.ranks.values() for call in log.calls())}:
        sides = sides or _first_difference(observed, group, to_the_end=has_failed or hangs)
    if sides and not has_failed and None in sides.values() and not _FINISHED.search(observed.ending.report):
        sides = None  # One rank is stuck for a reason of its own.
    was_stopped = observed.ending.status is None
    uneven = _uneven_epochs(observed, is_proven=not was_stopped) if sides or has_failed or was_stopped else None
    if uneven:
        yield uneven
    elif sides:
        yield _mismatch(sides)
    elif has_failed:
        yield _as_reported(observed)
    elif permuted := _permuted(observed):
        yield permuted
    count = min(sum(call.text != LEAVING for call in log.calls()) for log in observed.ranks.values())
    yield Checked(KIND, plural(count, "collective"))


def _first_difference(observed: Observations, group: tuple[int, ...], *, to_the_end: bool) -> CallsByRank | None:
    """Return the first calls that do not pair up. DDP's own are only inferred, so they count only after a failure."""
    ranks = [rank for rank in observed.ranks if not group or rank in group]

    def calls_of(rank: int) -> Iterator[Collective]:
        for call in observed.ranks[rank].calls():
            if call.group == group and not call.in_join and (to_the_end or not (call.by_ddp or call.text == LEAVING)):
                yield call

    for calls in (zip_longest if to_the_end else zip)(*map(calls_of, ranks)):
        if len({call and call.text for call in calls}) > 1 and any(call and call.text != LEAVING for call in calls):
            return dict(zip(ranks, calls, strict=True))
    return None


def _permuted(observed: Observations) -> Finding | None:
    """Find calls that pair up by their shapes, but whose values have the same names in another order on each rank."""
    streams = [(call for call in log.calls() if call.labels and not call.group) for log in observed.ranks.values()]
    for _, one_round in groupby(zip(*streams, strict=False), lambda calls: calls[0].round):
        first, *others = zip(*one_round, strict=True)
        for rank, calls in zip(list(observed.ranks)[1:], others, strict=True):
            if finding := _of_two_orders(first, calls, rank):
                return finding
    return None


def _of_two_orders(first: Sequence[Collective], other: Sequence[Collective], rank: int) -> Finding | None:
    def names(calls: Sequence[Collective], variable: str | None) -> list[tuple[str, Collective]]:
        """Without a variable, a call's line names it."""
        labels = [call.labels.get(variable, ("",)) if variable else (source.code_at(call.site),) for call in calls]
        return [(name, call) for own, call in zip(labels, calls, strict=True) for name in own]

    for variable in dict.fromkeys([*(name for call in first for name in call.labels), None]):
        ours, theirs = names(first, variable), names(other, variable)
        if sorted(name for name, _ in ours) != sorted(name for name, _ in theirs):
            continue
        for (one, call), (another, _) in zip(ours, theirs, strict=True):
            if one and another and one != another:
                evidence = f"{call.text} combines {one!r} of rank 0 with {another!r} of rank {rank}."
                cause = "The ranks go through the same values in different orders, as with a dict's keys."
                return Finding(KIND, "error", [0, rank], call.site, evidence, cause, "for key in sorted(values):")
    return None


def _uneven_epochs(observed: Observations, *, is_proven: bool) -> Finding | None:
    """Look for uneven epochs. The calls alone hide them, since ranks a step apart still pair their all-reduces."""
    calls = [call for log in observed.trainers.values() for call in islice(log.calls(), 5000)]
    by_hand = [call for steps in observed.early_steps[:2] for step in steps.values() for call in step.calls]
    if not any(call.payload == "gradients" for call in calls + by_hand) or any(call.in_join for call in calls):
        return None
    for loader in observed.training_loaders:
        for number, epochs in enumerate(zip(*loader.values(), strict=False), 1):
            ran_to_end = all(epoch.end for epoch in epochs) and source.loop_runs_to_its_end(epochs[0].start.site)
            by_rank = dict(zip(loader, epochs, strict=True))
            if (is_proven or ran_to_end) and (finding := _of_counts(by_rank, number) or _of_skips(by_rank, number)):
                return finding
    return None


def _of_counts(epochs: Mapping[int, Epoch], number: int) -> Finding | None:
    lengths = {rank: epoch.start.batches or (epoch.taken if epoch.end else None) for rank, epoch in epochs.items()}
    known = set(filter(None, lengths.values()))
    if not known or (len(known) == 1 and all(epoch.taken <= min(known) for epoch in epochs.values())):
        return None
    counts = _sides({rank: str(length or "more") for rank, length in lengths.items()})
    evidence = f"The ranks have uneven numbers of batches in epoch {number}: {counts}."
    cause = "Each batch has an all-reduce, so one rank's last ones meet whatever the others do next."
    return Finding(KIND, "error", list(epochs), first_of(epochs).start.site, evidence, cause, _JOIN)


def _of_skips(epochs: Mapping[int, Epoch], number: int) -> Finding | None:
    skipped = {rank: epoch.taken - epoch.taken_for_training for rank, epoch in epochs.items()}
    # A rank that is still in the epoch may have fetched a batch, and not come to its backward pass.
    least = {rank: count - (epochs[rank].end is None) for rank, count in skipped.items()}
    if max(least.values()) <= min(skipped.values()):
        return None
    counts = _sides({rank: str(count) for rank, count in skipped.items()})
    evidence = f"In epoch {number}, the batches without a backward pass are {counts}."
    cause = "A rank skips a batch by itself, and with it an all-reduce that the others make."
    fix = "dist.all_reduce(skip, dist.ReduceOp.MAX)  # then every rank skips, or none"
    loop = first_of(epochs).start.site
    site = source.condition_of_jump(loop, ast.Continue) or loop
    return Finding(KIND, "error", list(epochs), site, evidence, cause, fix)


def _sides(by_rank: Mapping[int, str]) -> str:
    ranks = {text: [rank for rank, own in by_rank.items() if own == text] for text in by_rank.values()}
    return "; ".join(f"{text} on {name_ranks(theirs)}" for text, theirs in ranks.items())


def _mismatch(sides: CallsByRank) -> Finding:
    calls = [call for call in sides.values() if call and call.text != LEAVING]
    texts = {rank: f"{call.text} at {at(call.site)}" if call else LEAVING for rank, call in sides.items()}
    evidence = f"The ranks' calls do not pair up: {_sides(texts)}."
    is_one_operation = len(calls) == len(sides) and len({call.text.partition("(")[0] for call in calls}) == 1
    forwards = [call.site for call in calls if "forward" in call.text]
    lone = [call.site for call in calls if not call.by_ddp and source.depends_on_the_rank(call.site)]
    backwards = [call.site for call in calls if call.by_ddp and call.payload]
    if forwards:
        site, cause = forwards[0], "Only some ranks call the wrapped model, whose forward pass broadcasts its buffers."
        fix = "output = model.module(inputs)  # where one rank evaluates alone"
    elif lone and not is_one_operation:
        site, cause = lone[0], "Only some ranks come to this line, and the others make another operation meanwhile."
        fix = f"{source.code_at(site)}  # on every rank, outside the test of the rank"
    elif backwards and (site := source.condition_of_jump(backwards[0], ast.Break)):
        cause = "One rank leaves the loop by itself, and the others go on."
        fix = "dist.all_reduce(stop, dist.ReduceOp.MAX)  # then every rank stops, or none"
    elif backwards:
        site, cause, fix = backwards[0], "Some ranks make more backward passes: uneven batch counts, or a skip.", _JOIN
    elif is_one_operation:
        site, cause = calls[0].site, f"The ranks pass another {_what_differs(calls)}."
        fix = "dist.all_reduce(tensor.to(torch.float32), dist.ReduceOp.SUM)  # one shape, dtype and op on every rank"
        if "gather" in calls[0].text:
            fix = "dist.all_gather_object(parts, tensor)  # it takes any shapes"
    else:
        site = min(calls, key=lambda call: call.site or ("", 0)).site
        cause = "The ranks make another operation here, or some leave this one out under a condition."
        fix = f"{source.code_at(site)}  # on every rank, outside any test of the rank"
    return Finding(KIND, "error", list(sides), site, evidence, cause, fix)


def _what_differs(calls: list[Collective]) -> str:
    matches = [re.search(r"\((\w+) (\[.*\]),? ?(.*)\)", call.text) for call in calls]
    columns = zip(*(match.groups() if match else ("", "", "") for match in matches), strict=True)
    names = [name for name, values in zip(("dtype", "shape", "reduce op"), columns, strict=True) if len({*values}) > 1]
    return " and ".join(names) or "argument"


def _as_reported(observed: Observations) -> Finding:
    """Take the mismatch from the launcher's report: the backend and the library compare more than the probe does."""
    headline, _, rest = observed.ending.report.partition("\nMeanwhile")[0].partition("\n")
    listed = _SIDE.findall(rest)
    sides = {int(rank): Collective(text, (os.path.abspath(file), int(line))) for rank, text, file, line in listed}
    if len(sides) > 1:
        return _mismatch(sides)
    found = re.search(r"at (\S+\.py):(\d+)", observed.ending.report)
    site = (os.path.abspath(found[1]), int(found[2])) if found else None
    fix = f"{source.code_at(site)}  # on every rank, with the same arguments"
    return Finding(KIND, "error", list(observed.ranks), site, headline, "The ranks go different ways.", fix)
