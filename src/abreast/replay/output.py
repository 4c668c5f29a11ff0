"""What a replay has found, as text and as JSON."""

from typing import Any

from abreast.replay.findings import Findings, MicroBatchFindings, Verdict, excess
from abreast.report import wording
from abreast.rundir import differences, formats

_MOST_ROWS = 32
_MOST_INDICES = 16
_STANDS_OUT = 3


def text(findings: Findings, step: int, *, has_digests: bool) -> str:
    parts = [_verdict(findings.verdict, step, has_digests)]
    if micro_batches := findings.micro_batches:
        parts += [_table(micro_batches), _outlier(micro_batches)]
    return "\n\n".join(parts)


def document(findings: Findings, step: int) -> Any:
    verdict, outlier = findings.verdict, _find_outlier(findings.micro_batches)
    micro_batches = [
        {
            "number": one.number,
            "pass": one.loop,
            "indices": one.indices,
            "loss": one.loss,
            "gradient_norm": one.gradient_norm,
        }
        for one in findings.micro_batches
    ]
    found = {
        "step": step,
        "matches": verdict.matches,
        "compared": None if verdict.matches is None else "digests" if verdict.by_digest else "losses",
        "first_different_step": verdict.first_different_step,
        "causes": verdict.causes,
        "suspects": [outlier.indices[row] for row in outlier.suspects] if outlier and outlier.indices else [],
        "first_layer_not_finite": outlier.layer if outlier else None,
        "micro_batches": micro_batches,
    }
    return formats.plain(found)


def _verdict(verdict: Verdict, step: int, has_digests: bool) -> str:
    lack = f"The run has no digest of step {step:,}" if has_digests else "The run has no digests"
    if verdict.matches is False:
        different = verdict.first_different_step
        place = "" if different == step else f" The replay parts from it at step {different:,}."
        return (
            f"Step {step:,} does not match the record.{place} There, {verdict.difference}."
            f"{'' if verdict.by_digest else f' {lack}, so only its losses were compared.'}\n"
            + differences.describe(verdict.causes, "the record against the replay")
        )
    if verdict.matches and verdict.by_digest:
        return f"Step {step:,} matches the record: its loss and the weights after it have the same bits."
    if verdict.matches:
        return f"The losses up to step {step:,} match the history. {lack}, so the weights were not compared."
    earlier = f" Up to step {verdict.last_same_step:,}, the replay matches." if verdict.last_same_step else ""
    return f"{lack} and has logged nothing there, so that step cannot be compared.{earlier}"


def _table(micro_batches: list[MicroBatchFindings]) -> str:
    has_passes = any(one.loop for one in micro_batches)
    lines = [f"{'micro-batch':>16}  {'loss':>10}  {'gradient norm':>13}  indices"]
    for one in micro_batches[:_MOST_ROWS]:
        name = f"{one.number} (pass {one.loop + 1})" if has_passes else str(one.number)
        loss = wording.number(one.loss) if one.has_weight else "no weight"
        indices = wording.ABSENT if one.indices is None else wording.some(list(map(str, one.indices)), _MOST_INDICES)
        lines.append(f"{name:>16}  {loss:>10}  {wording.number(one.gradient_norm):>13}  {indices}")
    if len(micro_batches) > _MOST_ROWS:
        lines.append(f"There are {len(micro_batches) - _MOST_ROWS:,} more, which --json lists.")
    return "\n".join(lines)


def _find_outlier(micro_batches: list[MicroBatchFindings]) -> MicroBatchFindings | None:
    """A batch of one micro-batch has nothing to compare that with, but one of its samples may stand out."""
    if not micro_batches:
        return None
    first = micro_batches[0]
    is_alone = len(micro_batches) == 1 and bool(first.suspects)
    return first if is_alone or excess(first, micro_batches) >= _STANDS_OUT else None


def _outlier(micro_batches: list[MicroBatchFindings]) -> str:
    if (outlier := _find_outlier(micro_batches)) is None:
        return "No micro-batch stands out. If this step is a spike, the cause may be the update before it."
    if outlier.indices is None:
        suspects = wording.some([f"row {row}" for row in outlier.suspects])
    else:
        suspects = wording.some([f"sample {outlier.indices[row]}" for row in outlier.suspects])
    if not outlier.is_finite:
        count = sum(not one.is_finite for one in micro_batches)
        lines = [f"{count} of {len(micro_batches)} micro-batches are not finite."] if count > 1 else []
        lines.append(f"In micro-batch {outlier.number}, {outlier.not_finite}.")
        return " ".join([*lines, f"That concerns {suspects}."] if suspects else lines)
    times = wording.number(float(f"{excess(outlier, micro_batches):.2g}"))
    lines = [f"Micro-batch {outlier.number} stands out, with {times} times the others' loss or gradient norm."]
    culprit = [f"Most of its gradient seems to come from {suspects}."] if suspects else []
    return (
        " ".join(lines + culprit) if len(micro_batches) > 1 else f"Most of the gradient seems to come from {suspects}."
    )
