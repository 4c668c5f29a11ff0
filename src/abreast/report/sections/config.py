"""How the runs were set up: what differs between them, and all of it."""

from functools import partial

from abreast.report import wording
from abreast.report.run_data import Limits, RunData
from abreast.rundir.differences import KeyPath, flatten
from abreast.rundir.run_info import RunInfo

_GROUPS = ("config", "settings", "environment")


def build(runs: list[RunData], limits: Limits, notes: list[str]) -> dict[str, object]:
    """Return the `differences`, and as `whole` the names and values in each group of each run."""
    # Only a finished run records its batch size, and its absence from another is no difference.
    compare_batches = all(run.info.summary for run in runs)
    setups = [_setup(run.info, compare_batches) for run in runs]
    paths = list(dict.fromkeys(path for setup in setups for path in setup))
    differing = [path for path in paths if len({setup.get(path) for setup in setups}) > 1]
    differing.sort(key=lambda path: _GROUPS.index(path[0]))
    shown = partial(wording.line, most=limits.value_characters)

    differences = []
    for path in differing[: limits.keys]:
        # A cell has a run's value, and whether that is unlike the first run's.
        cells = [(shown(setup.get(path, wording.ABSENT)), setup.get(path) != setups[0].get(path)) for setup in setups]
        differences.append({"group": path[0], "name": shown(_name(path)), "cells": cells})
    if len(differing) > limits.keys:
        notes.append(f"Left out: {wording.plural(len(differing) - limits.keys, 'more difference')}.")

    whole = []
    for run, setup in zip(runs, setups, strict=True):
        groups, left_out = {}, 0
        for group in ("config", "settings"):
            if members := [path for path in setup if path[0] == group]:
                groups[group] = [(shown(_name(path)), shown(setup[path])) for path in members[: limits.keys]]
                left_out += len(members[limits.keys :])
        whole.append(groups)
        if left_out:
            notes.append(f"Left out of {run.label}: {wording.plural(left_out, 'more key')}.")
    if any(len(value) > limits.value_characters for setup in setups for value in setup.values()):
        notes.append(f"Values are compared whole, but cut to {limits.value_characters:,} characters.")
    return {"differences": differences, "whole": whole}


def _setup(info: RunInfo, with_batches: bool) -> dict[KeyPath, str]:
    attempt = info.last_attempt
    batches = {name: info.summary[name] for name in ("size", "micro") if with_batches and name in info.summary}
    environment = {
        "workers": attempt.workers,
        "transport": attempt.transport,
        "git": {"commit": attempt.commit, "dirty": attempt.dirty} if attempt.commit else None,
        **{name: version for name, version in attempt.versions.items() if name not in info.settings},
    }
    groups = {
        "config": info.config,
        "settings": info.settings | batches,
        "environment": {name: value for name, value in environment.items() if value},
    }
    return dict(pair for group, value in groups.items() if value not in (None, {}) for pair in flatten((group,), value))


def _name(path: KeyPath) -> str:
    return ".".join(path[1:] or path)
