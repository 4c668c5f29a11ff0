"""What a worker says when it leaves, and the error that this gives the others."""

from abreast.errors import WorkerError

_BYSTANDER = "left because another worker had"


def farewell(error: BaseException | None) -> str:
    """What a worker that leaves tells those who still wait for it."""
    if error is None:
        return "left the run early"
    return _BYSTANDER if isinstance(error, WorkerError) else f"failed with {type(error).__name__}: {error}"


def lost_worker(farewells: dict[int, str]) -> WorkerError:
    """Blame the first of the departed that was no bystander. An empty farewell is a death."""
    rank = min(farewells, key=lambda rank: (farewells[rank] == _BYSTANDER, rank))
    cause = farewells[rank] or "ended without a word. It was killed, crashed or exited; its own output may say more."
    return WorkerError(f"Rank {rank} {cause}", [rank])
