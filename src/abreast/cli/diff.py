"""`abreast diff`: says where two runs part."""

import argparse
import sys
from pathlib import Path

from abreast.cli import outputs
from abreast.errors import UsageError, notify


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "diff",
        help="find the first step at which two runs part",
        description="Compare two runs step by step, and say where they part and what differs there.",
        epilog="The exit status is 0 if they agree as far as both go, 1 if they part, and 2 after an error.",
        allow_abbrev=False,
    )
    parser.add_argument("first", type=Path, metavar="A", help="a run's folder")
    parser.add_argument("second", type=Path, metavar="B", help="another")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the result there")
    parser.set_defaults(command=_diff)


def _diff(arguments: argparse.Namespace, rest: list[str]) -> None:
    from abreast.rundir import differences
    from abreast.rundir.comparison import compare_runs
    from abreast.rundir.digests import Digests
    from abreast.rundir.run_info import open_run

    if rest:
        raise UsageError(f"`abreast diff` takes two runs and --json FILE, but was also given {rest[0]!r}.")
    outputs.require_writable("json", arguments.json)
    first, second = open_run(arguments.first), open_run(arguments.second)
    digests = Digests(first.folder), Digests(second.folder)
    for source in (first, second, *digests):
        for problem in source.problems:
            notify(problem)
    comparison = compare_runs(first, second, digests)
    if not comparison.is_known:
        remedy = "Runs can be compared at a step of which both have a digest or a logged loss."
        raise UsageError(" ".join([comparison.verdict(), *comparison.notes, remedy]))
    step, lines = comparison.first_different_step, [comparison.verdict()]
    if step is not None:
        lines.append(differences.describe(comparison.causes, f"{first.folder} against {second.folder}"))
    outputs.show("\n".join(lines + comparison.notes))
    found = {"first_different_step": step, "last_same_step": comparison.last_same_step, "causes": comparison.causes}
    outputs.write_json(arguments.json, found | {"notes": comparison.notes})
    sys.exit(0 if step is None else 1)
