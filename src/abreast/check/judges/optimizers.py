"""stale-optimizer: an optimizer that holds parameters which the model no longer has."""

from collections.abc import Iterator

from abreast.check.evidence import Evidence
from abreast.check.findings import Checked, Finding, Unchecked, Verdict, at
from abreast.check.records import Census, Site
from abreast.report.wording import plural, some

KIND = "stale-optimizer"


def judge(evidence: Evidence) -> Iterator[Verdict]:
    stale: dict[Site, dict[int, Census]] = {}
    for rank, trace in evidence.ranks.items():
        for optimizer, census in {census.optimizer: census for census in trace.all(Census)}.items():
            if census.stale:
                stale.setdefault(optimizer, {})[rank] = census
    for optimizer, by_rank in stale.items():
        census = next(iter(by_rank.values()))
        words = f"At its step {census.step}, this optimizer holds {plural(len(census.stale), 'parameter')} that the "
        words += f"model does not have, of shape {some(census.stale, 4)}."
        where = f" at {at(census.replaced_at)}" if census.replaced_at else ""
        cause = f"The model, or a part of it, was replaced{where} after the optimizer had been made."
        if census.idle:
            words += f" Nothing updates {some(census.idle, 4)}."
        fix = "optimizer = torch.optim.AdamW(model.parameters())  # after the model has its last form"
        yield Finding(KIND, "error" if census.idle else "note", list(by_rank), optimizer, words, cause, fix)
    steps = any(one.updates for rounds in evidence.early_rounds for one in rounds.values())
    if steps or any(trace.has_bits for trace in evidence.ranks.values()):
        yield Checked(KIND, "each optimizer's parameters")
    else:
        yield Unchecked(KIND, "no optimizer made a step")
