"""Flags in torchrun's manner: in both spellings, and as PET_* variables."""

import argparse
import math
import os
import shlex
from collections.abc import Callable
from typing import Any

# torchrun's variables that do not follow its PET_ rule.
_OTHER_VARIABLES = {
    "--shutdown-timeout": "TORCH_ELASTIC_SHUTDOWN_TIMEOUT",
    "--log-line-prefix-template": "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE",
}
known: list[str] = []


def adder(group: argparse._ActionsContainer) -> Callable[..., None]:
    def flag(name: str, metavar: str | None, text: str, default: Any, *aliases: str, **options: Any) -> None:
        """Without `metavar`, it is a switch."""
        preset = os.environ.get(_variable(name), os.environ.get(_OTHER_VARIABLES.get(name, "")))
        if metavar is None:
            options |= {"action": "store_true", "default": (preset or "0").lower() not in ("0", "false")}
        else:
            options |= {"metavar": metavar or None, "default": default if preset is None else preset}
        dest = _dest(name)
        group.add_argument(*dict.fromkeys([*aliases[:1], name]), dest=dest, help=text, **options)
        if others := {f"--{dest}", *aliases[1:]} - {name}:
            options["default"] = argparse.SUPPRESS
            group.add_argument(*others, dest=dest, help=argparse.SUPPRESS, **options)
        known.append(name)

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
