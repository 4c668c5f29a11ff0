"""Patches torch.distributed, torch.multiprocessing and argparse in a process of the job, to work with the launcher."""

import argparse
import atexit
import functools
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from importlib import import_module
from typing import Any

from abreast._utils import activity
from abreast.launch.worker import env, heartbeat, shutdown

LOCAL_RANK_OPTIONS = ("--local-rank", "--local_rank")
OBSERVER_VARIABLE = "ABREAST_OBSERVER"  # Names a module whose `install` runs in each process, before the script.
_installed = False  # A forked process inherits it, together with the hooks.


def install() -> None:
    global _installed
    import torch.distributed as dist

    worker_env = env.read()
    if _installed or worker_env is None or not dist.is_available():
        return
    from abreast.launch.worker import store_redirect

    _installed = True
    store_redirect.install()
    atexit.register(shutdown.wait_for_gloo_threads)
    if worker_env.replace_gloo:
        from abreast.backend import registration

        registration.serve_gloo_too()
    if worker_env.pass_local_rank:
        prepend_arguments(_local_rank_argument)
    _hook_mp_spawn(import_module("torch.multiprocessing.spawn"))
    _hook_process_groups(dist.distributed_c10d, worker_env.hang_timeout)
    if worker_env.imitated_gpus:
        import_module("abreast.launch.worker.cpu").install(worker_env.imitated_gpus)
    if observer := os.environ.get(OBSERVER_VARIABLE):
        import_module(observer).install()


def _hook_process_groups(c10d: Any, hang_timeout: float | None) -> None:
    if hang_timeout is not None:
        # A group that the script gave no timeout must not give up before the launcher does.
        for name in ("default_pg_timeout", "default_pg_nccl_timeout"):
            if (default := getattr(c10d, name, None)) is not None:
                setattr(c10d, name, max(default, timedelta(seconds=hang_timeout + 60)))
    helper = c10d._new_process_group_helper
    signature = inspect.signature(helper)

    @functools.wraps(helper)
    def new_group(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        if not arguments["global_ranks_in_group"]:
            activity.rank = arguments["group_rank"]
        if isinstance(timeout := arguments.get("timeout"), timedelta):
            activity.longest_timeout = max(activity.longest_timeout, timeout.total_seconds())
        heartbeat.connect()
        return helper(*args, **kwargs)

    c10d._new_process_group_helper = new_group


def _hook_mp_spawn(spawn: Any) -> None:
    """Makes each child report its own error. mp.spawn passes on only the first, which may be a mere consequence."""
    wrap = spawn._wrap

    @functools.wraps(wrap)  # It is pickled by this name, and looked up by it in the child.
    def wrap_and_report(function: Callable[..., object], *rest: Any) -> None:
        def call(*args: Any) -> None:
            try:
                function(*args)
            except (Exception, SystemExit) as error:
                if heartbeat.is_failure(error):
                    heartbeat.report(error, passed_to_parent=True)
                raise

        wrap(call, *rest)

    spawn._wrap = wrap_and_report


def prepend_arguments(extra: Callable[[argparse.ArgumentParser, Sequence[str] | None], list[str]]) -> None:
    """Makes every parser read `extra(parser, args)` first, so that a value on the command line still wins."""
    parse = argparse.ArgumentParser.parse_known_args

    @functools.wraps(parse)
    def parse_known_args(self: argparse.ArgumentParser, args: Any = None, namespace: Any = None) -> Any:
        if first := extra(self, args):
            args = [*first, *(sys.argv[1:] if args is None else args)]
        return parse(self, args, namespace)

    argparse.ArgumentParser.parse_known_args = parse_known_args  # type: ignore[method-assign]


def _local_rank_argument(parser: argparse.ArgumentParser, _args: object) -> list[str]:
    """Only a parser that declares the option gets it, in the spelling that it declares."""
    for option in LOCAL_RANK_OPTIONS:
        action = parser._option_string_actions.get(option)
        if action is not None and action.nargs != 0 and "LOCAL_RANK" in os.environ:
            return [f"{option}={os.environ['LOCAL_RANK']}"]
    return []
