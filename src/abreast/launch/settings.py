"""How a job is to be run."""

import os
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field

from abreast.errors import UsageError, require_integer

MAX_WORKERS = 1024
HANG_SECONDS = 1800.0
STOP_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")

STDOUT, STDERR = 1, 2
"""Their descriptors, and also their bits in torchrun's --redirects and --tee."""


@dataclass(frozen=True)
class Output:
    mark: str = ""
    """What each line begins with: a template of $rank, $local_rank, $role_name and $hostname."""
    shown_ranks: frozenset[int] | None = None
    log_dir: str | None = None
    redirected: Mapping[int, int] = field(default_factory=dict)
    """By rank, the streams that go to a file only."""
    teed: Mapping[int, int] = field(default_factory=dict)
    """By rank, the streams that go to a file too."""
    filters: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    """By stream, texts whose lines are also collected in one file."""


@dataclass(frozen=True)
class Settings:
    workers: int
    output: Output | None = None
    """With None, the workers write to the launcher's own streams."""
    max_restarts: int = 0
    hang_timeout: float | None = None
    """With None, HANG_SECONDS or a longer timeout that the script has given a process group."""
    shutdown_timeout: float | None = None
    monitor_interval: float = 0.1
    stop_signals: tuple[str, ...] = STOP_SIGNALS
    port: int = 0
    run_id: str = field(default_factory=lambda: str(uuid.uuid4()))
    role: str = "default"
    start_method: str = "auto"
    serve_gloo: bool = False
    pass_local_rank: bool = False
    virtual_local_rank: bool = False
    short_reports: bool = True


def check_workers(workers: int) -> int:
    if os.name != "posix":
        raise UsageError("abreast cannot start workers on this system. Start the script with torchrun.")
    workers = require_integer("The number of workers", workers, 1, "a number of processes")
    if workers > MAX_WORKERS:
        raise UsageError(f"{workers:,} workers were asked for. Ask for at most {MAX_WORKERS:,} on one host.")
    return workers
