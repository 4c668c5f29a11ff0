"""`abreast replay`: runs a step of a run again."""

import argparse
import os
import shlex
import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from abreast.cli import config_file, outputs
from abreast.cli.flags import number
from abreast.cli.train import RECIPES
from abreast.errors import UsageError, notify

if TYPE_CHECKING:
    from abreast.launch.worker.programs import Program
    from abreast.rundir.run_info import RunInfo

_USAGE = "abreast replay RUN --step N [-n N] [--pdb] [--json FILE] [SCRIPT [ARG ...]]"


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    # The script's own options may have the names of these, so `_parse` has to find where they begin.
    parser = commands.add_parser(
        "replay", help="run a step again, and look inside it", add_help=False, prefix_chars="\0"
    )
    parser.add_argument("words", nargs=argparse.REMAINDER)
    parser.set_defaults(command=_replay)


def _parse(words: list[str]) -> argparse.Namespace:
    """Options may stand before and after RUN. All words from SCRIPT on are the script's."""
    parser = argparse.ArgumentParser(
        "abreast replay",
        usage=_USAGE,
        description="Run from the nearest earlier checkpoint to a step, compare the bits with the run's record, and "
        "show that step's micro-batches. The run's folder stays as it is. A recipe's run needs no script.",
        epilog="The exit status is 1 if the bits do not match, 2 if the step could not be run, and otherwise 0.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("rest", nargs=argparse.REMAINDER, metavar="RUN [SCRIPT [ARG ...]]")
    add("--step", type=number(int, 1), metavar="N", help="as the history counts it, from 1")
    add("-n", "--workers", type=number(int, 1), default=1, metavar="N", help="(default: 1)")
    add("-m", "--module", action="store_true", help="SCRIPT is a module, as with `python -m`")
    add("--pdb", action="store_true", help="stop in the debugger, in the step's first micro-batch")
    add("--json", type=Path, metavar="FILE", help="also write the result there")
    arguments = parser.parse_args(words)
    run, *rest = arguments.rest or [None]
    parser.parse_args(rest, arguments)
    if run is None or arguments.step is None:
        raise UsageError(f"Name a run's folder and, before any script, a step: {_USAGE}")
    if arguments.pdb and arguments.workers > 1:
        raise UsageError("--pdb needs one worker, so that it sees every micro-batch. Leave out -n.")
    arguments.run, arguments.program = Path(run), arguments.rest[arguments.rest[:1] == ["--"] :]
    return arguments


def _replay(given: argparse.Namespace, _unknown: list[str]) -> None:
    from abreast.launch import job

    arguments = _parse(given.words)
    outputs.require_writable("json", arguments.json)
    job.share_cores(arguments.workers)

    # These import NumPy, which must come after the cores have been shared.
    from abreast.replay import output, request, runner
    from abreast.rundir.digests import Digests
    from abreast.rundir.run_info import open_run

    info, step = open_run(arguments.run), arguments.step
    digests = Digests(info.folder)
    request.require_step(info, digests, step)
    program = _script(arguments) if arguments.program else _recipe(info, step)
    for problem in info.problems + digests.problems:
        notify(problem)
    checkpoint = request.find_checkpoint(info, step)
    first = checkpoint.contents["step"] if checkpoint else info.fork_step
    origin = f"the checkpoint {checkpoint.path}" if checkpoint else "the run's start, as it has no earlier checkpoint"
    notify(f"running {f'steps {first + 1:,} to' if first + 1 < step else 'step'} {step:,} again, from {origin}")
    outputs.stop_as_on_ctrl_c()
    path = checkpoint.path.absolute() if checkpoint else None
    findings, failure = runner.run_replay(
        program, arguments.workers, info.folder.absolute(), step, path, pdb=arguments.pdb
    )
    if findings.has_quit:
        return
    if findings.micro_batches or (findings.last_step or 0) >= step:
        outputs.show(output.text(findings, step, has_digests=bool(digests.is_known.any())))
        outputs.write_json(arguments.json, output.document(findings, step))
    if failure:
        raise UsageError(f"The script failed before the end of step {step:,}:\n{failure}")
    if findings.last_step is None:
        raise UsageError("The script has not started this run with abreast.start. Name the script that trained it.")
    if findings.last_step < step:
        raise UsageError(
            f"The script ended after step {findings.last_step:,}, before step {step:,}. "
            "Give it the arguments that the run had."
        )
    sys.exit(1 if findings.verdict.matches is False else 0)


def _script(arguments: argparse.Namespace) -> "Program":
    from abreast.launch.worker.programs import Script

    target, *words = arguments.program
    if not arguments.module and not os.path.exists(target):
        raise UsageError(f"There is no file {target!r}. Name the script that trained the run, without `python`.")
    return Script(target, tuple(words), arguments.module)


def _recipe(info: "RunInfo", step: int) -> "Program":
    """Only the recipe's name and options are taken from the folder. No recorded command is run."""
    attempt = info.attempt_at(step)
    name = next((word for word in attempt.command if word in RECIPES), None) if attempt.is_recipe else None
    if name is None:
        known = f" It was started as `{shlex.join(attempt.command)[:400]}`." if attempt.command else ""
        raise UsageError(
            f"{info.folder} is no run of a recipe, so name the script that trained it, and its arguments: "
            f"abreast replay {shlex.quote(str(info.folder))} --step {step} SCRIPT [ARG ...].{known}"
        )
    recipe = import_module(f"abreast.recipes.{name}")
    recorded = attempt.config if isinstance(attempt.config, dict) else {}
    values = {key: value for key, value in recorded.items() if key not in ("device", "trackers")}
    try:
        config = config_file.from_record(values, recipe.Config)
    except UsageError as error:
        raise UsageError(f"The config in {info.folder} is damaged: {error}") from None

    def train() -> None:
        if os.path.isdir(attempt.directory):  # The config's paths count from there.
            os.chdir(attempt.directory)
        recipe.train(config)

    return train
