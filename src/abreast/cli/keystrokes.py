"""`abreast keystrokes`: measures how much typing a run of the code recipe saves."""

import argparse
import json
from functools import cache, partial
from pathlib import Path

from abreast.cli.positionals import extra_paths
from abreast.errors import UsageError, notify

_WAYS = (
    "with the model alone, to the next word boundary",
    "with the model and the file, to that boundary at most",
    "with the model and the file, for several words where that pays",
)


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "keystrokes",
        help="measure how many keys a run of the code recipe saves",
        description="Simulate typing a run's held-out files, with the model alone and mixed with the file. "
        "A suggestion that is exactly right costs one key; otherwise one character is typed.",
        allow_abbrev=False,
    )
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder for its best checkpoint, or a checkpoint")
    parser.add_argument("paths", nargs="*", type=Path, metavar="PATH", help="folders or files to type instead")
    parser.add_argument("-n", "--workers", default="auto", metavar="N", help="a number, cpu, gpu or auto (default)")
    amount = parser.add_mutually_exclusive_group()
    amount.add_argument(
        "--characters", type=int, default=50_000, metavar="N", help="type about N, evenly spaced (default: 50000)"
    )
    amount.add_argument("--all", action="store_true", help="type every character")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.set_defaults(command=_keystrokes)


def _keystrokes(arguments: argparse.Namespace, rest: list[str]) -> None:
    from abreast.launch import job
    from abreast.launch.config import LaunchConfig
    from abreast.launch.worker_count import count_workers

    arguments.paths += extra_paths("keystrokes", rest)
    if arguments.characters < 1:
        raise UsageError(f"--characters is {arguments.characters}. Pass a number above 0, or --all.")
    workers = count_workers(arguments.workers)
    job.share_cores(workers)
    job.launch(partial(_simulate_typing, arguments), LaunchConfig(workers))


def _simulate_typing(arguments: argparse.Namespace) -> None:
    from abreast import start
    from abreast.recipes.code import keystrokes, sources
    from abreast.recipes.code.trained import TrainedModel

    with start() as run:
        # Rank 0 chooses the checkpoint, since a live run's best one may change, and keeps what it has loaded.
        load = cache(TrainedModel)
        checkpoint = run.once(lambda: load(arguments.run).checkpoint)
        trained = load(arguments.run if run.rank == 0 else checkpoint)
        if arguments.paths:
            scanned = run.once(lambda: sources.scan(arguments.paths))
            files = scanned.found
            if scanned.skipped and run.rank == 0:
                notify(scanned.describe() + scanned.name_skipped())
        else:
            files, gone = run.once(trained.held_out)
            if gone and run.rank == 0:
                notify(f"{gone:,} of the held-out files have changed or gone, and are left out")
        passages = keystrokes.passages(files, None if arguments.all else arguments.characters)
        characters, *counts = trained.count_keys(run, passages)
        alone, one_word, mixture = ({"keystrokes_saved": 1 - keys / characters, "keys": keys} for keys in counts)
        if run.rank == 0 and arguments.json:
            print(json.dumps({**alone, "characters": characters, "mixture_one_word": one_word, "mixture": mixture}))
        elif run.rank == 0:
            for way, keys in zip(_WAYS, counts, strict=True):
                saved = 1 - keys / characters
                print(f"{saved:.1%} of keystrokes saved: {keys:,} keys for {characters:,} characters, {way}")
