"""`abreast complete`: completes a prompt with a run of the code recipe."""

import argparse
import math
import os
import re
import sys
from pathlib import Path

from abreast.errors import UsageError

_MAX_PROMPT_BYTES = 32 << 20
_MAX_TOKENS = 100_000
_MAX_BEAMS = 16
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0d-\x1f\x7f-\x9f]")


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "complete",
        help="complete Python code with a run of the code recipe",
        description="Print a prompt and its completion, from the model and what the prompt has said so far. With "
        "--temperature or --beams, it comes from the model alone.",
        allow_abbrev=False,
    )
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder for its best checkpoint, or a checkpoint")
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="without it, or as -, standard input is read")
    parser.add_argument("--tokens", type=int, default=40, metavar="N", help="the most to add (default: 40)")
    search = parser.add_mutually_exclusive_group()
    search.add_argument("--beams", type=int, metavar="N", help="search this many completions side by side")
    search.add_argument("--temperature", type=float, metavar="T", help="sample; 1 is as the model has learnt")
    search.add_argument("--suggest", action="store_true", help="add only what is worth suggesting in an editor")
    parser.add_argument("--top-p", type=float, metavar="P", help="sample from this likeliest share (default: 0.95)")
    parser.add_argument("--seed", type=int, metavar="N", help="for sampling (default: a new one each time)")
    parser.add_argument("--no-echo", action="store_true", help="print the completion alone")
    parser.set_defaults(command=_complete)


def _complete(arguments: argparse.Namespace, rest: list[str]) -> None:
    _check_arguments(arguments, rest)
    import torch

    from abreast.recipes.code.suggester import Suggester, before_loop
    from abreast.recipes.code.trained import TrainedModel

    torch.set_num_threads(1)  # More threads only slow down matrix products this small.
    completer = TrainedModel(arguments.run).completer()
    prompt = _read_prompt(arguments.prompt)
    if arguments.suggest:
        completion = Suggester(completer).suggest(prompt)
    elif arguments.temperature:
        seed = torch.seed() if arguments.seed is None else arguments.seed % (1 << 64)
        completion = completer.sample(prompt, arguments.tokens, arguments.temperature, arguments.top_p or 0.95, seed)
    elif arguments.beams:
        completion = completer.beam(prompt, arguments.tokens, arguments.beams)
    else:
        completion = Suggester(completer).complete(prompt, arguments.tokens)
    completion = before_loop(completion)
    text = _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], completion if arguments.no_echo else prompt + completion)
    encoding = sys.stdout.encoding
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="" if text.endswith("\n") else "\n")


def _check_arguments(arguments: argparse.Namespace, rest: list[str]) -> None:
    if arguments.prompt is None and rest and (rest[0] in ("-", "--") or not rest[0].startswith("-")):
        # argparse leaves a prompt that follows an option unparsed.
        if rest[0] == "--" and len(rest) > 1:
            rest = rest[1:]
        arguments.prompt, *rest = rest
    if rest:
        raise UsageError(
            f"{rest[0]!r} is not an option of `abreast complete`. Put the whole prompt in quotes, "
            "and `--` before one that begins with a dash."
        )
    for name, most in (("tokens", _MAX_TOKENS), ("beams", _MAX_BEAMS)):
        if (value := getattr(arguments, name)) is not None and not 1 <= value <= most:
            raise UsageError(f"--{name} is {value}. Pass a number from 1 to {most:,}.")
    if arguments.temperature is not None and not 0 <= arguments.temperature < math.inf:
        raise UsageError(f"--temperature is {arguments.temperature}. Pass 0 or more, such as 0.8.")
    if arguments.top_p is not None and not 0 < arguments.top_p <= 1:
        raise UsageError(f"--top-p is {arguments.top_p}. Pass a number above 0, up to 1.")
    if arguments.temperature is None and (arguments.top_p, arguments.seed) != (None, None):
        raise UsageError("--top-p and --seed are for sampling. Add --temperature, such as 0.8.")


def _read_prompt(prompt: str | None) -> str:
    from abreast.recipes.code import files

    if prompt is None or prompt == "-":
        if sys.stdin and sys.stdin.isatty():
            print("Type the prompt, and end it with Ctrl-D.", file=sys.stderr)
        data = sys.stdin.buffer.read(_MAX_PROMPT_BYTES + 1) if sys.stdin else b""
        if len(data) > _MAX_PROMPT_BYTES:
            raise UsageError(f"The prompt is over the limit of {_MAX_PROMPT_BYTES >> 20} MiB. Only its end counts.")
    else:
        data = os.fsencode(prompt)
    try:
        return files.decode(data, declared=prompt in (None, "-"))
    except files.UnusableFileError:
        raise UsageError("The prompt is not text in UTF-8 or in the encoding that it declares. Convert it.") from None
