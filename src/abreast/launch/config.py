"""The options of a job, as the launcher gets them from the command line or from `spawn`."""

import os
import signal
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field

from abreast.errors import UsageError, require_integer

MAX_WORKERS = 1024
DEFAULT_HANG_TIMEOUT = 1800.0
STOP_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
STDOUT, STDERR = 1, 2  # The file descriptors, which are also the bits in torchrun's --redirects and --tee.


@dataclass(frozen=True)
class OutputConfig:
    prefix: str = ""  # Begins each line. It is a template of $rank, $local_rank, $role_name and $hostname.
    shown_ranks: frozenset[int] | None = None
    log_dir: str | None = None
    redirected: Mapping[int, int] = field(default_factory=dict)  # By local rank, the streams that go only to a file.
    teed: Mapping[int, int] = field(default_factory=dict)  # By local rank, the streams that also go to a file.
    filters: Mapping[int, tuple[str, ...]] = field(default_factory=dict)  # By stream, texts whose lines are collected.


@dataclass(frozen=True)
class ClusterConfig:
    """How the hosts of a job find each other. The last four fields are named as in torch's --rdzv-conf."""

    min_nodes: int
    max_nodes: int
    endpoint: str
    port: int
    node_rank: int | None  # None if the rendezvous numbers the hosts.
    rdzv_id: str = "none"
    local_address: str | None = None
    is_host: bool | None = None  # Whether this host serves the rendezvous store. By default, the endpoint's host does.
    ssh_hosts: tuple[str, ...] = ()  # The names of all hosts, if one command has started them over ssh.
    join_timeout: float = 600
    last_call_timeout: float = 5
    keep_alive_interval: float = 2
    keep_alive_max_attempt: float = 5

    @property
    def is_elastic(self) -> bool:
        return self.min_nodes < self.max_nodes

    @property
    def heartbeat_timeout(self) -> float:
        """A host counts as lost after this many seconds without a heartbeat."""
        return self.keep_alive_interval * self.keep_alive_max_attempt


@dataclass(frozen=True)
class LaunchConfig:
    workers: int  # The number on this host.
    output: OutputConfig | None = None  # With None, the workers write straight to the launcher's streams.
    max_restarts: int = 0
    hang_timeout: float | None = None  # With None, the default or a longer timeout of a process group applies.
    shutdown_timeout: float | None = None
    monitor_interval: float = 0.1
    stop_signals: tuple[str, ...] = STOP_SIGNALS
    port: int = 0
    run_id: str = field(default_factory=lambda: str(uuid.uuid4()))
    launch_id: str = field(default_factory=lambda: str(uuid.uuid4()))  # Unlike `run_id`, it is always unique.
    role: str = "default"
    start_method: str = "auto"
    replace_gloo: bool = False
    pass_local_rank: bool = False
    virtual_local_rank: bool = False
    imitated_gpus: int = 0  # With --cpu, the number of GPUs that the script is told of.
    hash_seeds_from: int | None = None  # Fresh interpreters get this plus their rank as PYTHONHASHSEED.
    short_reports: bool = True
    cluster: ClusterConfig | None = None

    @property
    def stop_signal_numbers(self) -> set[signal.Signals]:
        return {signal.Signals[name] for name in self.stop_signals}

    @property
    def handled_signal_numbers(self) -> set[signal.Signals]:
        """The launcher passes all of these on to the workers."""
        return {*self.stop_signal_numbers, signal.SIGUSR1, signal.SIGUSR2}


def check_workers(workers: int) -> int:
    if os.name != "posix":
        raise UsageError("abreast cannot start workers on this system. Start the script with torchrun.")
    workers = require_integer("The number of workers", workers, 1, "a number of processes")
    if workers > MAX_WORKERS:
        raise UsageError(f"{workers:,} workers were asked for. Ask for at most {MAX_WORKERS:,} on one host.")
    return workers
