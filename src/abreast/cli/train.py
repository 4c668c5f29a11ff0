"""`abreast train`."""

import argparse
from functools import partial
from importlib import import_module

RECIPES = {
    "toy": "a two-layer regression on generated data, in seconds",
    "mnist": "a small convolutional network on MNIST or Fashion-MNIST",
    "convnet": "a synthetic load of convolutions, for measuring how training scales",
    "code": "a language model of Python source, for `abreast complete`",
}


def add_to(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "train",
        help=f"train a recipe: {', '.join(RECIPES)}",
        description="Train a recipe. `abreast train RECIPE --help` lists its options.",
        usage="abreast train RECIPE [-n N] [--config FILE] [OPTION ...]",
    )
    parser.add_argument("-n", "--workers", default="1", metavar="N", help="a number, or cpu, gpu or auto (default: 1)")
    parser.add_argument("--config", metavar="FILE", help="options in TOML; flags override them")
    recipes = parser.add_subparsers(
        title="recipes", dest="recipe", metavar="RECIPE", required=True, prog="abreast train"
    )
    for name, summary in RECIPES.items():
        # The recipe's own parser gets everything else, --help included.
        recipe = recipes.add_parser(name, help=summary, add_help=False, allow_abbrev=False)
        recipe.add_argument("--config", default=argparse.SUPPRESS, metavar="FILE")
        recipe.add_argument("-n", "--workers", default=argparse.SUPPRESS, metavar="N")
    parser.set_defaults(command=_train)


def _train(arguments: argparse.Namespace, options: list[str]) -> None:
    import tyro

    from abreast.cli import config_file
    from abreast.launch import job
    from abreast.launch.settings import Settings
    from abreast.launch.workforce import count_workers

    workers = count_workers(arguments.workers)
    job.share_cores(workers)
    recipe = import_module(f"abreast.recipes.{arguments.recipe}")
    description = f"Train {RECIPES[arguments.recipe]}. Add -n N for N workers, and --config FILE for options in TOML."
    presets = getattr(recipe, "PRESETS", {})
    defaults = config_file.load(arguments.config, recipe.Config, presets, _preset(options) if presets else None)
    config = tyro.cli(
        recipe.Config, args=options, default=defaults, prog=f"abreast train {arguments.recipe}", description=description
    )
    job.launch(partial(recipe.train, config), Settings(workers))


def _preset(options: list[str]) -> str | None:
    """It has to be known before the other flags are parsed, since it gives their defaults."""
    parser = argparse.ArgumentParser("abreast train", add_help=False, allow_abbrev=False)
    parser.add_argument("--preset")
    name: str | None = parser.parse_known_args(options)[0].preset
    return name
