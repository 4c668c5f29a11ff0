"""collective-mismatch: ranks that do not make the same collectives."""

import re
from collections.abc import Iterator, Mapping
from itertools import zip_longest

from abreast.check import source
from abreast.check.evidence import Evidence
from abreast.check.findings import Checked, Finding, Verdict, at
from abreast.check.judges.data import training_loaders
from abreast.check.records import LEAVING, Call, Site
from abreast.errors import name_ranks
from abreast.report.wording import plural

KIND = "collective-mismatch"
# The launcher's words for a job that failed with no rank at fault by itself.
_OUT_OF_STEP = re.compile(
    r"disagree on|out of step|while others still needed|ended while rank|left the run early|hangs: .* for each other"
)
_JOIN = "with model.join():  # around the loop, or give every rank as many batches"


def judge(evidence: Evidence) -> Iterator[Verdict]:
    headline = evidence.ending.report.partition("\n")[0]
    has_failed, hangs = bool(_OUT_OF_STEP.search(headline)), "hangs" in headline
    count, sides = 0, None
    for group in {(), *(call.group for trace in evidence.ranks.values() for call in trace.calls())}:
        compared, found = _first_difference(evidence, group, to_the_end=has_failed or hangs)
        count, sides = count + compared, sides or found
    if sides is not None and not has_failed and None in sides.values() and not _waits_for_the_finished(evidence):
        sides = None  # One rank is stuck for a reason of its own.
    goes_on = evidence.ending.status is None
    if (sides or has_failed or goes_on) and (uneven := _uneven_epochs(evidence, is_proven=not goes_on)):
        yield uneven
    elif sides:
        yield _mismatch(sides)
    elif has_failed:
        yield _as_reported(evidence)
    yield Checked(KIND, plural(count, "collective"))


def _waits_for_the_finished(evidence: Evidence) -> bool:
    return bool(re.search(r"^  rank.*: (finished|ended|past the end)", evidence.ending.report, re.MULTILINE))


def _first_difference(
    evidence: Evidence, group: tuple[int, ...], *, to_the_end: bool
) -> tuple[int, dict[int, Call | None] | None]:
    """DDP's own calls are only inferred, so they count only once the job has failed."""
    ranks = [rank for rank in evidence.ranks if not group or rank in group]

    def calls_of(rank: int) -> Iterator[Call]:
        for call in evidence.ranks[rank].calls():
            if call.group == group and not call.in_join and (to_the_end or not (call.by_ddp or call.text == LEAVING)):
                yield call

    count = 0
    for calls in (zip_longest if to_the_end else zip)(*map(calls_of, ranks)):
        if len({call and call.text for call in calls}) > 1 and any(call and call.text != LEAVING for call in calls):
            return count, dict(zip(ranks, calls, strict=True))
        count += 1
    return count, None


def _uneven_epochs(evidence: Evidence, *, is_proven: bool) -> Finding | None:
    """Ranks that are a step apart still pair their all-reduces, until one of them does something else."""
    calls = [call for trace in evidence.trainers.values() for call, _ in zip(trace.calls(), range(5000), strict=False)]
    averages = any(call.by_ddp and "gradients" in call.text for call in calls) or any(
        call.on == "gradients" for rounds in evidence.early_rounds[:2] for one in rounds.values() for call in one.calls
    )
    for groups in training_loaders(evidence) if averages and not any(call.in_join for call in calls) else ():
        for number, epochs in enumerate(zip(*groups.values(), strict=False), 1):
            site = epochs[0].opened.site
            if not is_proven and not (all(epoch.closed for epoch in epochs) and source.loop_runs_to_its_end(site)):
                continue
            lengths = [epoch.opened.batches or (epoch.closed and epoch.taken) for epoch in epochs]
            ended = [length for length in lengths if length]
            is_longer = any(
                not length and epoch.taken > min(ended, default=epoch.taken)
                for length, epoch in zip(lengths, epochs, strict=True)
            )
            if len(set(ended)) > 1 or is_longer:
                counts = {rank: str(length or "more") for rank, length in zip(groups, lengths, strict=True)}
                words = f"The ranks have uneven numbers of batches in epoch {number}: {_sides(counts)}."
                cause = "Each batch has an all-reduce, so one rank's last ones meet whatever the others do next."
                return Finding(KIND, "error", list(groups), site, words, cause, _JOIN)
            skipped = {r: e.taken - e.taken_for_training for r, e in zip(groups, epochs, strict=True)}
            is_over = [epoch.closed is not None for epoch in epochs]
            if len(set(skipped.values())) > 1 and (
                all(is_over) or max(skipped.values()) > min(skipped.values()) + 1 or any(is_over)
            ):
                words = f"In epoch {number}, the batches without a backward pass are {_sides({r: str(n) for r, n in skipped.items()})}."
                cause = "A rank skips a batch by itself, and with it an all-reduce that the others make."
                fix = "dist.all_reduce(skip, dist.ReduceOp.MAX)  # then every rank skips, or none"
                return Finding(KIND, "error", list(groups), source.line_that_skips(site), words, cause, fix)
    return None


def _sides(by_rank: Mapping[int, str]) -> str:
    ranks = {text: [rank for rank, own in by_rank.items() if own == text] for text in by_rank.values()}
    return "; ".join(f"{text} on {name_ranks(theirs)}" for text, theirs in ranks.items())


def _mismatch(sides: Mapping[int, Call | None]) -> Finding:
    calls = [call for call in sides.values() if call and call.text != LEAVING]
    texts = {rank: f"{call.text} at {at(call.site)}" if call else LEAVING for rank, call in sides.items()}
    words = f"The ranks' calls do not pair up: {_sides(texts)}."
    site: Site = calls[0].site
    if forward := next((call for call in calls if "forward" in call.text), None):
        site, cause = forward.site, "Only some ranks call the wrapped model, whose forward pass broadcasts its buffers."
        fix = "output = model.module(inputs)  # where one rank evaluates alone"
    elif summing := next((call for call in calls if call.by_ddp and "gradients" in call.text), None):
        site, cause, fix = summing.site, "Some ranks make more backward passes: uneven batch counts, or a skip.", _JOIN
    elif len(calls) == len(sides) and len({call.text.partition("(")[0] for call in calls}) == 1:
        cause = f"The ranks pass another {_what_differs(calls)}."
        fix = "dist.all_reduce(tensor.to(torch.float32), dist.ReduceOp.SUM)  # one shape, dtype and op on every rank"
    else:
        site = min(calls, key=lambda call: call.site or ("", 0)).site
        cause = "The ranks make another operation here, or some leave this one out under a condition."
        fix = f"{source.code_at(site)}  # on every rank, outside any test of the rank"
    return Finding(KIND, "error", list(sides), site, words, cause, fix)


def _what_differs(calls: list[Call]) -> str:
    parts = [re.findall(r"\((\w+) (\[.*\]),? ?(.*)\)", call.text) or [("", "", "")] for call in calls]
    differs = [len({own[0][at] for own in parts}) > 1 for at in range(3)]
    return " and ".join(name for name, it in zip(("dtype", "shape", "reduce op"), differs, strict=True) if it)


def _as_reported(evidence: Evidence) -> Finding:
    report = evidence.ending.report
    found = re.search(r"(?:at |\()([^\n(]+?\.py):(\d+)", report)
    site = (found[1], int(found[2])) if found else None
    lines = report.partition("\nMeanwhile")[0].splitlines()
    words = " ".join(line.strip() for line in lines[: max(1, len(lines) - 1)])
    fix = f"{source.code_at(site)}  # on every rank, with the same arguments"
    return Finding(KIND, "error", list(evidence.ranks), site, words, "The ranks go different ways.", fix)
