"""Records what a process does apart from training: which rank it is, when it leaves, and which files it writes."""

import argparse
import atexit
import fcntl
import multiprocessing
import multiprocessing.util
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import torch
import torch.distributed as dist

from abreast._utils import callsite
from abreast._utils.patching import observe
from abreast.check import source
from abreast.check.config import CheckProbeConfig
from abreast.check.probe.recording import emit, emit_once, guarded, user_site
from abreast.check.records import (
    LEAVING,
    Collective,
    CpuSubstitute,
    FileWrite,
    ProcessRank,
    ResultsShared,
    TemporaryFile,
    Unobserved,
)
from abreast.launch.file_rollback import hook_native_saves, is_user_file
from abreast.launch.worker import cpu, env, hooks

_FLAGS = {"--rank": "RANK", "--world-size": "WORLD_SIZE", "--world_size": "WORLD_SIZE"}

_SEEDED_VARIABLE = "ABREAST_CHECK_SEEDED"
_MAX_WRITES_OF_A_FILE, _MAX_FILES = 8, 10_000


def record_rank(config: CheckProbeConfig, finish: Callable[[], None]) -> None:
    """Record when the process joins and leaves, and pass the rank to a script that expects it as a flag."""
    worker_env = env.read()
    has_copies = worker_env is not None and worker_env.workers > 1  # The launcher has started the script several times.
    started = set()

    def refuse_copies(*_: Any, **__: Any) -> None:
        """The script starts its own workers, so the check must kill this job and start a single copy."""
        config.spawn_marker.touch()
        time.sleep(600)

    @guarded()
    def before_joining(_backend: object = None, init_method: str | None = None, *_: Any, **__: Any) -> None:
        if (url := urlparse(init_method or "")).scheme == "file" and not os.path.lexists(url.path):
            emit(TemporaryFile(os.path.abspath(url.path)))
        if has_copies and multiprocessing.parent_process() is not None:
            refuse_copies()

    @guarded()
    def before_starting(process: multiprocessing.Process) -> None:
        """Notice workers as they are started, and not after they have spent seconds on importing torch."""
        code = getattr(getattr(process, "_target", None), "__code__", None)
        if code is not None and callsite.is_users(code.co_filename) and not dist.is_initialized():
            if code in started:
                refuse_copies()
            started.add(code)

    @guarded()
    def joined(*_: Any, **__: Any) -> None:
        if dist.is_initialized() and (dist.get_world_size() > 1 or not has_copies):
            emit(ProcessRank(dist.get_rank(), dist.get_world_size()))
            multiprocessing.util.Finalize(None, finish, exitpriority=0)  # A forked child skips atexit.

    @guarded()
    def leaving(group: object = None) -> None:
        if group in (None, dist.group.WORLD) and sys.exception() is None:
            finish()
            emit(Collective(LEAVING, user_site()))

    observe(dist, "init_process_group", before_joining, always=joined)
    observe(dist, "destroy_process_group", leaving)
    atexit.register(finish)
    if has_copies:
        observe(import_module("torch.multiprocessing.spawn"), "start_processes", refuse_copies)
        observe(multiprocessing.process.BaseProcess, "start", before_starting)
        hooks.prepend_arguments(_rank_flags)


def seed_rank_0(seed: int) -> None:
    """Processes that the script starts inherit RANK, and must not all get the same seed."""
    if os.environ.get("RANK") == "0" and os.environ.setdefault(_SEEDED_VARIABLE, str(os.getpid())) == str(os.getpid()):
        torch.default_generator.manual_seed(seed)


def record_stand_ins() -> None:
    def on_gpu_seed(*_: Any, **__: Any) -> None:
        if "rank" in source.code_at(user_site()).lower() and callsite.is_users(sys._getframe(2).f_code.co_filename):
            emit_once(Unobserved(("same-randomness",), "the script seeds each rank's GPU, and none was used"))

    cpu.on_substitute = lambda what: emit_once(CpuSubstitute(what))
    for name in ("manual_seed", "manual_seed_all"):
        observe(torch.cuda, name, on_gpu_seed)


def _rank_flags(parser: argparse.ArgumentParser, args: Sequence[str] | None) -> list[str]:
    actions = parser._option_string_actions
    if args is not None or "--rank" not in actions or _means_another_rank(actions["--rank"]):
        return []
    return [f"{flag}={os.environ[name]}" for flag, name in _FLAGS.items() if flag in actions]


def _means_another_rank(action: argparse.Action) -> bool:
    """The --rank of a low-rank adapter, for example, has a default above 0."""
    return action.nargs == 0 or (isinstance(action.default, int) and action.default > 0)


def record_writes(trial_folder: Path, count_collectives: Callable[[], int]) -> None:
    writes: Counter[str] = Counter()
    locks: set[int] = set()
    own_prefix = os.path.realpath(trial_folder) + os.sep

    @guarded("write-race")
    def on_write(path: Any, *, is_safe: bool = False) -> None:
        if not isinstance(path, str | bytes | os.PathLike):
            return
        path = os.path.realpath(os.fsdecode(path))
        if path.startswith(own_prefix) or not is_user_file(path) or path.endswith(".lock") or len(writes) > _MAX_FILES:
            return
        writes[path] += 1
        if dist.get_rank() if dist.is_initialized() else os.environ.get("RANK", "0") != "0":
            emit(ResultsShared())
        if writes[path] <= _MAX_WRITES_OF_A_FILE:
            emit(FileWrite(path, user_site(), time.monotonic(), count_collectives(), is_safe or bool(locks)))

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & (os.O_TRUNC | os.O_APPEND):
            on_write(arguments[0], is_safe=not arguments[2] & os.O_TRUNC)
        elif event == "os.rename":
            on_write(arguments[1], is_safe=True)
        elif event == "fcntl.flock" and "abreast" not in sys._getframe(1).f_globals["__name__"]:
            if arguments[1] & fcntl.LOCK_UN:
                locks.discard(arguments[0])
            else:
                locks.add(arguments[0])

    sys.addaudithook(audit)
    hook_native_saves(on_write)
