"""The flags of `abreast run`: its own, and all of torchrun's in both spellings and as PET_* variables."""

import argparse
import difflib
import math
import os
import shlex
from collections.abc import Callable
from typing import Any

from abreast.errors import UsageError
from abreast.launch.settings import STOP_SIGNALS

# torchrun's variables that do not follow its PET_ rule.
_OTHER_VARIABLES = {
    "--shutdown-timeout": "TORCH_ELASTIC_SHUTDOWN_TIMEOUT",
    "--log-line-prefix-template": "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE",
}
_HIDDEN = argparse.SUPPRESS
_known: list[str] = []


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "run",
        help="run any PyTorch script on several workers, in place of torchrun",
        description="Run a script on several workers of this host, and explain any failure or hang.",
        epilog="torchrun's other flags are honoured where they apply to one host, and else refused. Flags may be spelt "
        "with underscores, or set as variables such as PET_MAX_RESTARTS.",
        usage="abreast run [-n N] [OPTION ...] SCRIPT [ARG ...]",
        allow_abbrev=False,
    )
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="SCRIPT [ARG ...]", help="passed on unchanged")
    parser.set_defaults(command=_run)

    flag = _adder(parser.add_argument_group("workers"))
    flag(
        "--nproc-per-node",
        "N",
        "a number, or cpu, gpu or auto for one on each (default: 1)",
        "1",
        "-n",
        "--workers",
        "--nproc",
    )
    flag("--module", None, "SCRIPT is a module, as with `python -m`", False, "-m")
    flag("--no-python", None, "SCRIPT is a program of its own, such as a shell script", False)
    flag(
        "--start-method", "HOW", "fork or spawn (default: fork, where the script cannot tell)", None, type=_start_method
    )
    flag("--keep-gloo", None, 'leave "gloo" to torch, without shared memory or the comparing of calls', False)
    flag("--use-env", None, "do not pass --local-rank to a script that declares it", False)
    flag("--master-port", "PORT", "(default: a free one)", 0, type=number(int, 0, 65535))

    flag = _adder(parser.add_argument_group("failures"))
    flag(
        "--hang-timeout",
        "S",
        "end the job when ranks have waited this long (default: 1800)",
        None,
        type=number(float, 1e-3, 1e9),
    )
    flag("--max-restarts", "K", "start all workers again after up to K failures (default: 0)", 0, type=number(int, 0))
    flag(
        "--shutdown-timeout",
        "S",
        "time for workers to end (default: 30, or 5 after a failure)",
        None,
        type=number(float, 0),
    )

    flag = _adder(parser.add_argument_group("output"))
    flag("--log-dir", "DIR", "also write each rank's output to files below DIR", None)
    flag("--tee", "STREAMS", "log only these: 1 is stdout, 2 stderr, 3 both; by rank as 0:1,1:3", "0", "-t")
    flag("--redirects", "STREAMS", "log these and do not show them", "0", "-r")
    flag("--local-ranks-filter", "RANKS", "show only these ranks, as in 0,2", None, type=_ranks)
    flag("--log-line-prefix-template", "TEXT", "the mark on each line (default: '[rank ${rank}] ')", None)

    flag = _adder(parser)
    for name in ("--standalone", "--run-path", "--virtual-local-rank"):
        flag(name, None, _HIDDEN, False)
    for name in (
        "rdzv-endpoint",
        "rdzv-id",
        "rdzv-conf",
        "local-addr",
        "logs-specs",
        "numa-binding",
        "print-completion",
    ):
        flag(f"--{name}", "", _HIDDEN, None)
    flag("--nnodes", "", _HIDDEN, "1", "--nnode")
    flag("--node-rank", "", _HIDDEN, 0, type=number(int, 0))
    flag("--master-addr", "", _HIDDEN, "127.0.0.1")
    flag("--rdzv-backend", "", _HIDDEN, "static")
    flag("--role", "", _HIDDEN, "default")
    flag("--event-log-handler", "", _HIDDEN, "null")
    flag("--monitor-interval", "", _HIDDEN, 0.1, type=number(float, 1e-3, 86400))
    flag("--signals-to-handle", "", _HIDDEN, ",".join(STOP_SIGNALS))
    flag("--duplicate-stdout-filters", "", _HIDDEN, (), type=_texts)
    flag("--duplicate-stderr-filters", "", _HIDDEN, (), type=_texts)


def _run(arguments: argparse.Namespace, unknown: list[str]) -> None:
    from abreast.cli import run

    run.run(arguments, unknown)


def _adder(group: argparse._ActionsContainer) -> Callable[..., None]:
    def flag(name: str, metavar: str | None, text: str, default: Any, *aliases: str, **options: Any) -> None:
        """Without `metavar`, it is a switch."""
        preset = os.environ.get(_variable(name), os.environ.get(_OTHER_VARIABLES.get(name, "")))
        if metavar is None:
            options |= {"action": "store_true", "default": (preset or "0").lower() not in ("0", "false")}
        else:
            options |= {"metavar": metavar or None, "default": default if preset is None else preset}
        dest = _dest(name)
        group.add_argument(*aliases[:1], name, dest=dest, help=text, **options)
        if others := {f"--{dest}", *aliases[1:]} - {name}:
            options["default"] = argparse.SUPPRESS
            group.add_argument(*others, dest=dest, help=_HIDDEN, **options)
        _known.append(name)

    return flag


def _dest(name: str) -> str:
    return name.removeprefix("--").replace("-", "_")


def _variable(name: str) -> str:
    return f"PET_{_dest(name).upper()}"


def as_given(arguments: argparse.Namespace, name: str) -> str:
    """For messages. A value from a variable is easy to overlook."""
    value = str(getattr(arguments, _dest(name)))
    source = f" (from {_variable(name)})" if os.environ.get(_variable(name)) == value else ""
    return f"{name} {shlex.quote(value) if value.isprintable() else ascii(value)}{source}"


def refuse_unknown(unknown: list[str]) -> None:
    if unknown:
        near = difflib.get_close_matches(unknown[0].partition("=")[0].replace("_", "-"), _known, 1, 0.75)
        remedy = f"Did you mean {near[0]}?" if near else "A script's own options go after its name."
        raise UsageError(f"`abreast run` has no option {unknown[0]!r}. {remedy}")


def number(kind: type[float], least: float, most: float = math.inf) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            if least <= (value := kind(text)) <= most:
                return value
        except ValueError:
            pass
        bounds = f"of at least {least:g}" if most == math.inf else f"from {least:g} to {most:,.0f}"
        raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' * (kind is int)}number {bounds}")

    return convert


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
