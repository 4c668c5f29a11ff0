"""What differs between two attempts and could change the bits. Each cause begins with its kind, such as "code: "."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from abreast.rundir.run_info import Attempt

KeyPath = tuple[str, ...]

_DEEPEST = 8
_MOST_OF_A_KIND = 8
_LONGEST_VALUE = 80
_KINDS = {"torch": "build", "processor": "processor", "device": "processor"}
_CHANGING_NO_BIT = {
    *("folder", "out", "out_dir", "output_dir", "name", "comment", "resume", "fork", "trackers", "progress"),
    *("save_every", "save_minutes", "keep", "layer_stats", "log_interval", "transport", "backend", "shard_optimizer"),
}
"""Keys of a config that go to arguments of `start` on which no bit depends."""
_UNKNOWN = (
    "Nothing that abreast records differs there. Look for a random generator that it does not seed, state that is not "
    "attached, an argument that is not in the config, or a small change in the data. If there is none, suspect a "
    "kernel that is not deterministic, or the hardware."
)


def between_attempts(first: Attempt, second: Attempt) -> list[str]:
    """The first one's values come first. What only one of them has recorded is no difference."""
    causes = []
    for name, value in first.settings.items():
        causes += changes(_KINDS.get(name, "settings"), {name: value}, {name: second.settings.get(name, value)})
    if False in (first.settings.get("exact"), second.settings.get("exact")):
        name = "with exact=False, the number of workers"
        causes += changes("settings", {name: first.workers}, {name: second.workers})
    if first.config is not None and second.config is not None:
        causes += changes("settings", _config(first), _config(second))
    causes += _code_changes(first, second)
    shared = sorted(first.versions.keys() & second.versions.keys() - first.settings.keys())
    return causes + changes("build", *({name: one.versions[name] for name in shared} for one in (first, second)))


def changes(kind: str, first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    def show(value: Any) -> str:
        return "unset" if value is None else str(value)[:_LONGEST_VALUE]

    names = [name for name in {**first, **second} if first.get(name) != second.get(name)]
    causes = [f"{kind}: {name} is {show(first.get(name))} against {show(second.get(name))}" for name in names]
    if len(causes) > _MOST_OF_A_KIND:
        causes[_MOST_OF_A_KIND:] = [f"{kind}: {len(causes) - _MOST_OF_A_KIND:,} more values differ"]
    return causes


def describe(causes: list[str], order: str) -> str:
    """`order` says whose values come first, as in "then against now"."""
    return f"What differs ({order}):" + "".join(f"\n  {cause}" for cause in causes) if causes else _UNKNOWN


def flatten(path: KeyPath, value: object) -> Iterator[tuple[KeyPath, str]]:
    if isinstance(value, dict) and value and len(path) < _DEEPEST:
        for name, item in value.items():
            yield from flatten((*path, name), item)
    else:
        # Values are written as JSON, so that the text "1" is seen to differ from the number.
        yield path, json.dumps(value, ensure_ascii=False, sort_keys=True)


def _config(attempt: Attempt) -> dict[str, str]:
    skipped = _CHANGING_NO_BIT | attempt.settings.keys()
    values = {".".join(path): text for path, text in flatten(("config",), attempt.config) if text != "null"}
    return {name: text for name, text in values.items() if name.removeprefix("config.") not in skipped}


def _code_changes(first: Attempt, second: Attempt) -> list[str]:
    """One of them may not have imported a module yet."""
    edited = [name for name, checksum in first.sources.items() if second.sources.get(name, checksum) != checksum]
    names = ["the script" if name == "__main__" else f"the module {name}" for name in edited[:_MOST_OF_A_KIND]]
    causes = [f"code: there are changes in {', '.join(names)}"] if names else []
    if first.commit and second.commit and first.commit != second.commit:
        causes.append(f"code: the git commit is {first.commit[:10]} against {second.commit[:10]}")
    elif (first.dirty or second.dirty) and not (first.sources and second.sources) and not first.is_recipe:
        causes.append("code: there were uncommitted changes, which cannot be compared")
    return causes
