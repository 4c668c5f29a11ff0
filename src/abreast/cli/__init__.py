"""The `abreast` command. Each subcommand has a module, which only parses arguments and prints."""

import argparse
import signal
import sys
from importlib.metadata import version

from abreast.cli import check, complete, diff, doctor, keystrokes, replay, report, run_flags, runs, scale, train
from abreast.errors import UsageError, notify


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="abreast",
        description="Data-parallel training for PyTorch, with the same bits on any number of workers.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"abreast {version('abreast')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (run_flags, train, complete, keystrokes, check, scale, doctor, runs, report, replay, diff):
        module.add_to(commands)
    arguments, rest = parser.parse_known_args(sys.argv[1:] or ["--help"])
    try:
        arguments.command(arguments, rest)
    except UsageError as error:
        notify(str(error))
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
