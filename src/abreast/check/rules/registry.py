"""The list of all rules.

To add one, write a function that takes `Observations` and yields a `Finding` for each mistake, and then `Checked` or
`Unchecked`. Add it to RULES and its kind to KINDS. The tests then ask for a script of that kind in their corpus.
"""

from collections.abc import Callable, Iterable

from abreast.check.findings import RuleResult, Unchecked
from abreast.check.observations import Observations
from abreast.check.records import Unobserved
from abreast.check.rules import (
    bits,
    buffers,
    collectives,
    coverage,
    data,
    evaluation,
    files,
    gradients,
    optimizers,
    order,
    randomness,
    removed,
    replicas,
    schedule,
)


def _has_several_ranks(observed: Observations) -> bool:
    return len(observed.ranks) > 1


def _trains_without_the_library(observed: Observations) -> bool:
    return len(observed.trainers) > 1 and not observed.uses_library


# Each rule stands with the condition under which it is applied.
RULES: dict[Callable[[Observations], Iterable[RuleResult]], Callable[[Observations], bool]] = {
    removed.check: lambda _: True,
    collectives.check: _has_several_ranks,
    files.check: _has_several_ranks,
    bits.check: lambda observed: observed.uses_library,
    replicas.check: _trains_without_the_library,
    data.check: _trains_without_the_library,
    order.check: _trains_without_the_library,
    evaluation.check: _trains_without_the_library,
    randomness.check: _trains_without_the_library,
    gradients.check: _trains_without_the_library,
    coverage.check: _trains_without_the_library,
    buffers.check: _trains_without_the_library,
    schedule.check: _trains_without_the_library,
    optimizers.check: lambda observed: observed.uses_library or _trains_without_the_library(observed),
}
# Every report says of each of these kinds whether it was checked.
KINDS = (
    *("replicas-diverge", "same-data", "same-order", "eval-leak", "same-randomness", "collective-mismatch"),
    *("uneven-weighting", "write-race", "stale-optimizer", "padded-eval", "redundant-sync", "gradient-scale"),
    *("missed-data", "different-data", "local-state", "idle-updates", "partial-eval"),
)
_KINDS_WITH_THE_LIBRARY = ("replicas-diverge", "collective-mismatch", "write-race", "stale-optimizer")


def apply_rules(observed: Observations) -> list[RuleResult]:
    results: list[RuleResult] = []
    for unobserved in observed.from_all_processes(Unobserved):
        results += [Unchecked(kind, unobserved.reason) for kind in unobserved.kinds]
    for rule, applies in RULES.items():
        if applies(observed):
            results += rule(observed)
    if observed.uses_library:
        reason = "abreast's own API divides, seeds and weights the data, so a script does not"
        results += [Unchecked(kind, reason) for kind in KINDS if kind not in _KINDS_WITH_THE_LIBRARY]
    mentioned = {result.kind for result in results}
    return results + [Unchecked(kind, "no two ranks were seen to train") for kind in KINDS if kind not in mentioned]
