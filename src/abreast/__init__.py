"""Data-parallel training for PyTorch that gives the same bits on any number of workers."""

from importlib import import_module
from typing import TYPE_CHECKING

from abreast.errors import AbreastError, MismatchError, UsageError, WorkerError

if TYPE_CHECKING:
    from abreast.batch import Batch
    from abreast.launch.spawning import spawn
    from abreast.loading import Saved, load
    from abreast.run import Run
    from abreast.starting import start
    from abreast.tracking.tracker import Tracker

__all__ = [
    "AbreastError",
    "Batch",
    "MismatchError",
    "Run",
    "Saved",
    "Tracker",
    "UsageError",
    "WorkerError",
    "load",
    "spawn",
    "start",
]

# Imported at first use, because torch takes seconds to load and `abreast --help` does not need it.
_HOMES = {
    "Batch": "batch",
    "Run": "run",
    "Saved": "loading",
    "load": "loading",
    "spawn": "launch.spawning",
    "start": "starting",
    "Tracker": "tracking.tracker",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'abreast' has no attribute {name!r}")
        return getattr(import_module(f"abreast.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
