"""The `abreast` command: argument parsing and printing only."""

import argparse
import os
import signal
import sys
from importlib.metadata import version

from abreast.cli import run, train
from abreast.errors import UsageError, notify


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="abreast", description="Data-parallel training for PyTorch, with the same bits on any number of workers."
    )
    parser.add_argument("--version", action="version", version=f"abreast {version('abreast')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    run.add_to(commands)
    train.add_to(commands)
    arguments, rest = parser.parse_known_args(sys.argv[1:] or ["--help"])
    try:
        failure = arguments.command(arguments, rest)
    except UsageError as error:
        notify(str(error))
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    if failure is not None:
        notify(failure.report)
    sys.stdout.flush()
    os._exit(0 if failure is None else failure.status)  # Unloading torch would take a second more.
