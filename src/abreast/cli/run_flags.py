"""The flags of `abreast run`: its own, and all of torchrun's in both spellings and as PET_* variables."""

import argparse
import difflib

from abreast.cli import host_flags
from abreast.cli.flags import adder, known_flags, number
from abreast.errors import UsageError
from abreast.launch.config import STOP_SIGNALS

_HIDDEN = argparse.SUPPRESS


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "run",
        help="run any PyTorch script on several workers, in place of torchrun",
        description="Run a script on several workers, of this host or of many, and explain any failure or hang.",
        epilog="torchrun's other flags are honoured, or else refused by name. Flags may be spelt "
        "with underscores, or set as variables such as PET_MAX_RESTARTS.",
        usage="abreast run [-n N] [OPTION ...] SCRIPT [ARG ...]",
        allow_abbrev=False,
    )
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="SCRIPT [ARG ...]", help="passed on unchanged")
    parser.set_defaults(command=_run)

    flag = adder(parser.add_argument_group("workers"))
    text = "a number, or cpu, gpu or auto for one on each (default: 1)"
    flag("--nproc-per-node", "N", text, "1", "-n", "--workers", "--nproc")
    flag("--module", None, "SCRIPT is a module, as with `python -m`", False, "-m")
    flag("--no-python", None, "SCRIPT is a program of its own, such as a shell script", False)
    text = "fork or spawn (default: fork, where the script cannot tell)"
    flag("--start-method", "HOW", text, None, type=_start_method)
    flag("--keep-gloo", None, 'leave "gloo" to torch, without shared memory or the comparing of calls', False)
    flag("--use-env", None, "do not pass --local-rank to a script that declares it", False)
    text = "cpu or cuda, for abreast.start (default: cuda, if there is a GPU)"
    flag("--device", "KIND", text, None, choices=["cpu", "cuda"])
    flag("--cpu", None, "run a script that was written for CUDA and NCCL without a GPU", False)

    host_flags.add(adder(parser.add_argument_group("several hosts")))

    flag = adder(parser.add_argument_group("failures"))
    text = "end the job when ranks have waited this long (default: 1800)"
    flag("--hang-timeout", "S", text, None, type=number(float, 1e-3, 1e9))
    host_flags.add_max_restarts(flag)
    text = "time for workers to end (default: 30, or 5 after a failure)"
    flag("--shutdown-timeout", "S", text, None, type=number(float, 0))

    flag = adder(parser.add_argument_group("output"))
    flag("--log-dir", "DIR", "also write each rank's output to files below DIR", None)
    flag("--tee", "STREAMS", "log only these: 1 is stdout, 2 stderr, 3 both; by rank as 0:1,1:3", "0", "-t")
    flag("--redirects", "STREAMS", "log these and do not show them", "0", "-r")
    flag("--local-ranks-filter", "RANKS", "show only these ranks, as in 0,2", None, type=_ranks)
    flag("--log-line-prefix-template", "TEXT", "the prefix of each line (default: '[rank ${rank}] ')", None)

    flag = adder(parser)
    for name in ("--run-path", "--virtual-local-rank"):
        flag(name, None, _HIDDEN, False)
    for name in ("--logs-specs", "--numa-binding", "--print-completion"):
        flag(name, "", _HIDDEN, None)
    flag("--role", "", _HIDDEN, "default")
    flag("--event-log-handler", "", _HIDDEN, "null")
    flag("--monitor-interval", "", _HIDDEN, 0.1, type=number(float, 1e-3, 86400))
    flag("--signals-to-handle", "", _HIDDEN, ",".join(STOP_SIGNALS))
    flag("--duplicate-stdout-filters", "", _HIDDEN, (), type=_texts)
    flag("--duplicate-stderr-filters", "", _HIDDEN, (), type=_texts)


def _run(arguments: argparse.Namespace, unknown: list[str]) -> None:
    from abreast.cli import run

    run.run(arguments, unknown)


def refuse_unknown(unknown: list[str]) -> None:
    if unknown:
        near = difflib.get_close_matches(unknown[0].partition("=")[0].replace("_", "-"), known_flags, 1, 0.75)
        remedy = f"Did you mean {near[0]}?" if near else "A script's own options go after its name."
        raise UsageError(f"`abreast run` has no option {unknown[0]!r}. {remedy}")


def _start_method(text: str) -> str:
    if text not in ("fork", "forkserver", "spawn"):
        raise argparse.ArgumentTypeError(f"{text!r} is not fork or spawn")
    return text.removesuffix("server")  # The launcher is itself such a server.


def _ranks(text: str) -> frozenset[int] | None:
    if text and not all(part.strip().isdecimal() for part in text.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of ranks, such as 0,2")
    return frozenset(map(int, text.split(","))) if text else None


def _texts(text: str) -> tuple[str, ...]:
    """A doubled comma stands for a comma."""
    return tuple(part.replace("\0", ",") for part in text.replace(",,", "\0").split(",") if part)
