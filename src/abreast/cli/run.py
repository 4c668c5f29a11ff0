"""`abreast run`: from its flags to a job."""

import argparse
import os
import shutil
import signal
from dataclasses import replace

from abreast._utils import network
from abreast.cli import host_flags, run_flags
from abreast.cli.flags import as_given
from abreast.errors import UsageError
from abreast.launch import job
from abreast.launch.config import STDERR, STDOUT, LaunchConfig, OutputConfig
from abreast.launch.worker import preflight
from abreast.launch.worker.programs import Command, Script
from abreast.launch.worker_count import count_workers


def run(arguments: argparse.Namespace, unknown: list[str]) -> None:
    run_flags.refuse_unknown(unknown)
    _refuse_unsupported(arguments)
    host_flags.start_remotes(arguments)
    program = _program(arguments)
    workers = host_flags.assigned_workers() or count_workers(arguments.nproc_per_node)
    config = LaunchConfig(
        workers=workers,
        output=_output(arguments, workers),
        max_restarts=arguments.max_restarts,
        hang_timeout=arguments.hang_timeout,
        shutdown_timeout=arguments.shutdown_timeout,
        monitor_interval=arguments.monitor_interval,
        stop_signals=_stop_signals(arguments.signals_to_handle),
        role=arguments.role,
        start_method=arguments.start_method or "auto",
        replace_gloo=not arguments.keep_gloo,
        pass_local_rank=not arguments.use_env,
        virtual_local_rank=arguments.virtual_local_rank,
        imitated_gpus=max(workers, 2) if arguments.cpu else 0,  # A script that starts its own workers finds two.
    )
    if arguments.device:
        os.environ["ABREAST_DEVICE"] = arguments.device
    job.launch(program, host_flags.place(config, arguments))


def _refuse_unsupported(arguments: argparse.Namespace) -> None:
    refusals = [
        ("--event-log-handler", arguments.event_log_handler != "null", "abreast emits no elastic events. Drop it."),
        ("--logs-specs", arguments.logs_specs not in (None, "default"), "Use --log-dir, --redirects and --tee."),
        ("--device", arguments.cpu and arguments.device == "cuda", "It contradicts --cpu. Drop one."),
        ("--numa-binding", arguments.numa_binding, "Bind each worker with --no-python and numactl."),
        ("--print-completion", arguments.print_completion, "abreast has no shell completion."),
    ]
    for flag, refused, reason in refusals:
        if refused:
            raise UsageError(f"{as_given(arguments, flag)} cannot be honoured. {reason}")


def _program(arguments: argparse.Namespace) -> Script | Command:
    words = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not words:
        raise UsageError("There is no script to run. Name one: abreast run -n 2 train.py")
    if arguments.module and (arguments.no_python or arguments.run_path):
        raise UsageError("-m runs a Python module, so it cannot go with --no-python or --run-path. Drop one.")
    if arguments.no_python and not arguments.run_path:
        return _command(words)
    if not arguments.module and not os.path.exists(words[0]):
        where = f" on {network.host_name()}" if host_flags.spans_hosts(arguments) else ""
        raise UsageError(f"There is no file {words[0]!r}{where}. Give the path of a script, or -m and a module's name.")
    if (python := os.environ.get("PYTHON_EXEC")) and not arguments.run_path:
        return _command([python, "-u", "-m", *words] if arguments.module else [python, "-u", *words])
    script = Script(words[0], tuple(words[1:]), arguments.module)
    return script if arguments.use_env else replace(script, local_rank_option=preflight.local_rank_option(script))


def _command(words: list[str]) -> Command:
    if shutil.which(words[0]) is None:
        raise UsageError(f"There is no executable {words[0]!r}. Give a program on PATH, or a path such as ./train.sh.")
    return Command(tuple(words))


def _output(arguments: argparse.Namespace, workers: int) -> OutputConfig | None:
    redirected = _streams_by_rank(arguments, "--redirects", workers)
    teed = _streams_by_rank(arguments, "--tee", workers)
    if arguments.log_dir and not redirected and not teed:
        teed = dict.fromkeys(range(workers), STDOUT | STDERR)
    prefix = arguments.log_line_prefix_template
    if prefix is None:
        prefix = "[rank ${rank}] " if workers > 1 or host_flags.spans_hosts(arguments) else ""
    output = OutputConfig(
        prefix=prefix,
        shown_ranks=arguments.local_ranks_filter,
        log_dir=arguments.log_dir,
        redirected=redirected,
        teed=teed,
        filters={STDOUT: arguments.duplicate_stdout_filters, STDERR: arguments.duplicate_stderr_filters},
    )
    untouched = OutputConfig(filters={STDOUT: (), STDERR: ()})
    return None if workers == 1 and output == untouched else output


def _streams_by_rank(arguments: argparse.Namespace, flag: str, workers: int) -> dict[int, int]:
    text = getattr(arguments, flag.lstrip("-"))
    pairs = [part.split(":") for part in text.split(",")] if ":" in text else [(str(r), text) for r in range(workers)]
    if not all(len(pair) == 2 and pair[0].isdecimal() and pair[1] in ("0", "1", "2", "3") for pair in pairs):
        raise UsageError(
            f"{as_given(arguments, flag)} names no streams. Give 1 for standard output, 2 for standard "
            "error or 3 for both; or that for each rank, as in 0:1,1:3."
        )
    return {int(rank): int(streams) for rank, streams in pairs if streams != "0"}


def _stop_signals(text: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in text.split(",") if name.strip())
    for name in names:
        if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP", "SIGCHLD"):
            raise UsageError(f"--signals-to-handle cannot take {name!r}. Name signals such as SIGTERM,SIGUSR1.")
    return names
