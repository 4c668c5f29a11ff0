"""`abreast run`."""

import argparse
import os

from abreast.errors import UsageError
from abreast.launch import job
from abreast.launch.failure import Failure
from abreast.launch.programs import Script


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "run",
        help="run a script on several workers",
        description="Run a script on several workers of this host. If one fails, all end, and its error is shown.",
        usage="abreast run [-n N] [-m] SCRIPT [ARG ...]",
        allow_abbrev=False,
    )
    add_workers(parser, "--nproc-per-node", "--nproc_per_node")
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT is a module, as with `python -m`")
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="SCRIPT [ARG ...]", help="passed on unchanged")
    parser.set_defaults(command=_run)


def add_workers(parser: argparse.ArgumentParser, *aliases: str) -> None:
    parser.add_argument("-n", "--workers", *aliases, type=int, default=1, metavar="N", help="how many (default: 1)")


def _run(arguments: argparse.Namespace, unknown: list[str]) -> Failure | None:
    if unknown:
        raise UsageError(f"`abreast run` has no option {unknown[0]!r}. A script's own options go after its name.")
    program = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not program:
        raise UsageError("There is no script to run. Name one: abreast run -n 2 train.py")
    if not arguments.module and not os.path.isfile(program[0]):
        raise UsageError(f"There is no file {program[0]!r}. Give the path of a script, or -m and a module's name.")
    return job.launch(Script(program[0], tuple(program[1:]), arguments.module), arguments.workers)
