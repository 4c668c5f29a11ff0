"""local-state: a buffer that training depends on, and that follows each rank's own data."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from abreast.check import distances
from abreast.check.findings import Checked, Finding, RuleResult
from abreast.check.observations import Observations
from abreast.check.records import BufferRead, BufferState
from abreast.report.wording import plural, some

KIND = "local-state"
_ROUNDING = 1e-5


def check(observed: Observations) -> Iterator[RuleResult]:
    states: dict[str, dict[tuple[int, bool], dict[int, BufferState]]] = defaultdict(lambda: defaultdict(dict))
    for rank, log in observed.trainers.items():
        for state in log.all(BufferState):
            states[state.name][state.moment][rank] = state
    reads = {read.name: read.site for read in observed.from_all_processes(BufferRead)}
    if local := [name for name in states if name in reads and _stays_apart(list(states[name].values()))]:
        names = list(dict.fromkeys(name.partition("#")[0] for name in local))
        evidence = (
            f"Training changes {some(names, 4)} differently on each rank, and the module's output depends on that."
        )
        cause = "Each rank updates this state from its own rows. "
        if any(backward.ddp for steps in observed.early_steps for step in steps.values() for backward in step.passes):
            cause += "DDP does not average buffers: it overwrites them with rank 0's, unless broadcast_buffers=False."
        else:
            cause += "Nothing brings the ranks' copies together."
        fix = "dist.all_reduce(update)  # before the buffer takes it"
        ranks = list(observed.trainers)
        yield Finding(KIND, "warning", ranks, reads[local[0]], evidence, cause, fix, follows=("replicas-diverge",))
    yield Checked(KIND, f"{plural(len(states), 'buffer')} that training changed, apart from those of norm layers")


def _stays_apart(moments: list[dict[int, BufferState]]) -> bool:
    """One that is averaged now and then agrees at some moment. One that changes its shape is a cache."""
    sketches = [{rank: state.sketch for rank, state in own.items()} for own in moments]
    # Where rank 0's copy has not changed, agreement is no average: DDP has sent that copy to all, as in an evaluation.
    shared = [own for before, own in pairwise([{}, *sketches]) if len(own) > 1 and own.get(0) != before.get(0)]
    shapes = {state.shape for own in moments for state in own.values()}
    apart = [distances.spread(own) > _ROUNDING * distances.total_size(own.values()) for own in shared]
    return len(shapes) == 1 and sum(apart) > 1 and all(apart[apart.index(True) :])
