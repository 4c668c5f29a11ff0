"""`abreast check`."""

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path

from abreast.cli import outputs
from abreast.cli.flags import number
from abreast.errors import UsageError, notify


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "check",
        help="find the silent mistakes in a data-parallel script",
        usage="abreast check [-n N] [OPTION ...] SCRIPT [ARG ...]",
        description="Run an unmodified script on several workers, and report what is silently wrong with it. "
        "The script really runs, but files that it replaces or removes are put back.",
        epilog="The exit status is 0 if it is clean, 1 if errors were found, and 2 if it could not be checked. "
        "In an argument, {rank} and {world_size} stand for each worker's.",
        allow_abbrev=False,
    )
    add, seconds = parser.add_argument, number(float, 1e-3, 1e9)
    add("program", nargs=argparse.REMAINDER, metavar="SCRIPT [ARG ...]")
    spellings = ("-n", "--workers", "--nproc-per-node", "--nproc_per_node")
    add(*spellings, type=number(int, 2), default=2, metavar="N", help="(default: 2)")
    add("-m", "--module", action="store_true", help="SCRIPT is a module, as with `python -m`")
    add("--cpu", action="store_true", help="run a script that was written for CUDA and NCCL without a GPU")
    add("--steps", type=number(int, 1), metavar="S", help="stop after this many updates")
    add("--seconds", type=seconds, metavar="S", help="stop after training this long (default: 45, or with --steps 600)")
    add("--whole-epochs", action="store_true", help="do not shorten epochs to fit those bounds")
    add("--hang-timeout", type=seconds, default=30, metavar="S", help="the longest that ranks may wait (default: 30)")
    add("--timeout", type=seconds, default=1800, metavar="S", help="for the whole run, set-up included (default: 1800)")
    add("--strict", action="store_true", help="exit with 1 for warnings too")
    add("--json", type=Path, metavar="FILE", help="also write the report there")
    add("-q", "--quiet", action="store_true", help="hide the script's own output")
    parser.set_defaults(command=_check)


def _check(arguments: argparse.Namespace, unknown: list[str]) -> None:
    from abreast.launch import job
    from abreast.launch.worker import preflight
    from abreast.launch.worker.programs import Script

    words = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if unknown:
        raise UsageError(f"`abreast check` has no option {unknown[0]!r}. A script's own options go after its name.")
    if not words or not (arguments.module or os.path.exists(words[0])):
        problem = f"There is no file {words[0]!r}" if words else "There is no script to check"
        raise UsageError(f"{problem}. Name one: abreast check -n 2 train.py")
    outputs.require_writable("json", arguments.json)
    job.share_cores(arguments.workers)

    # These import NumPy, which must come after the cores have been shared.
    from abreast.check import output, runner
    from abreast.check.config import CheckOptions

    script = Script(words[0], tuple(words[1:]), arguments.module)
    options = CheckOptions(
        script=replace(script, local_rank_option=preflight.local_rank_option(script)),
        workers=arguments.workers,
        seconds=arguments.seconds or (600 if arguments.steps else 45),
        steps=arguments.steps,
        shorten=not arguments.whole_epochs,
        cpu=arguments.cpu,
        timeout=arguments.timeout,
        hang_timeout=arguments.hang_timeout,
        quiet=arguments.quiet,
    )
    notify(f"{words[0]} really runs now, on {options.workers} workers; files that it replaces are put back")
    outputs.stop_as_on_ctrl_c()
    report = runner.run_check(options)
    status = report.status(strict=arguments.strict)
    outputs.show("\n" + output.text(report))
    outputs.write_json(arguments.json, output.document(report, status))
    sys.exit(status)
