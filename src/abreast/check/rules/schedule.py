"""idle-updates: a learning rate that has run out long before the training does."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile

from abreast.check.findings import Checked, Finding, RuleResult, Unchecked
from abreast.check.observations import Observations, ProcessLog, first_of
from abreast.check.records import Site

KIND = "idle-updates"
_MIN_IDLE, _MIN_SHARE = 3, 0.1


def check(observed: Observations) -> Iterator[RuleResult]:
    log, workers = first_of(observed.trainers), len(observed.trainers)
    by_optimizer = _idle(log)
    for optimizer, (idle, total) in by_optimizer.items():
        if total > idle >= max(_MIN_IDLE, _MIN_SHARE * total):
            alone_idle, alone_total = (_idle(observed.alone) if observed.alone else {}).get(optimizer, (0, 0))
            last = first_of(observed.early_steps[-1])
            evidence = f"The last {idle:,} of {total:,} updates have a learning rate of 0."
            cause, fix = "The schedule is shorter than the training.", "total_steps = epochs * len(loader)"
            if last.scheduler_steps == workers:
                cause = (
                    f"The scheduler takes {workers} steps for each update. Accelerate steps it once for each process."
                )
                fix = "total_steps *= accelerator.num_processes  # or do not prepare the scheduler"
            elif alone_idle < _MIN_IDLE and alone_total > total:
                cause = "On one worker it does not run out, so its length is divided by the workers once too often."
            yield Finding(KIND, "warning", list(observed.trainers), last.scheduler or optimizer, evidence, cause, fix)
    if not by_optimizer:
        yield Unchecked(KIND, "no optimizer made a step")
    elif observed.ending.how == "finished" and not observed.was_shortened:
        yield Checked(KIND, "the learning rate of every update")
    else:
        yield Unchecked(KIND, "the end of the schedule was not reached")


def _idle(log: ProcessLog) -> dict[Site, tuple[int, int]]:
    """For each optimizer, return how many of its last updates have no rate, and how many it has made."""
    has_rate: dict[Site, list[bool]] = defaultdict(list)
    for step in log.steps():
        for update in step.updates:
            has_rate[update.optimizer].append(any(rate > 0 for rate in update.rates))
    return {
        site: (len(list(takewhile(lambda has: not has, reversed(own)))), len(own)) for site, own in has_rate.items()
    }
