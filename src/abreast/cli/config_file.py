"""Reads a recipe's options from a TOML file, and checks them against their types."""

import codecs
import dataclasses
import difflib
import os
import re
import tomllib
import types
import typing
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal

from abreast.cli import host_flags
from abreast.errors import UsageError

_LARGEST_BYTES = 128 << 10
# tomllib's time and memory grow with the square of the number of parts in a key such as a.b.c.
_DEEP_KEY = re.compile(
    r"""(?m)(?:^|[\[{,])[ \t]*+(?:(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){20}"""
)
_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text in quotes",
    Path: "a path in quotes",
}


def load(
    path: str | None,
    config_class: Any,
    presets: Mapping[str, Mapping[str, Any]] | None = None,
    preset: str | None = None,
) -> Any:
    """The file overrides the preset, which overrides the defaults. `preset` replaces the one that the file names."""
    try:
        values = _options(path, config_class) if path else {}
        name = preset or values.get("preset", "")
        if presets and name in presets:
            values = {**presets[name], **values, "preset": name}
        return config_class(**values)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def from_record(values: Mapping[str, Any], config_class: Any) -> Any:
    """The config that a run has recorded as JSON. Options that it lacks get their defaults."""
    kinds = _kinds(config_class)
    known = {name: value for name, value in values.items() if name in kinds}
    for name, value in known.items():
        if value is not None or types.NoneType not in typing.get_args(kinds[name]):
            known[name] = _checked(name, value, kinds[name])
    return config_class(**known)


def _kinds(config_class: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(config_class)
    return {field.name: hints[field.name] for field in dataclasses.fields(config_class)}


def _options(path: str, config_class: Any) -> dict[str, Any]:
    """Keys are spelt as the flags are, or with underscores. Paths count from the working directory."""
    kinds = _kinds(config_class)
    values: dict[str, Any] = {}
    for key, value in _parse(path).items():
        name = key.replace("-", "_")
        if kinds.get(name.removeprefix("no_")) is bool and name.startswith("no_"):
            name, value = name.removeprefix("no_"), not _checked(key, value, bool)
        if name not in kinds:
            raise UsageError(_explain_unknown_key(key, value, kinds))
        if name in values:
            raise UsageError(f"{name} is set twice, in two spellings. Remove one.")
        values[name] = _checked(key, value, kinds[name])
    return values


def _parse(path: str) -> dict[str, Any]:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(_LARGEST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{error.strerror}. Give --config the path of a TOML file.") from None
    if len(data) > _LARGEST_BYTES:
        raise UsageError("it is larger than 128 KB, the limit for a config. Give --config the path of a TOML file.")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"line {line} is not UTF-8. Save the file as UTF-8.") from None
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if deep := _DEEP_KEY.search(text):
        raise UsageError(f"there is no option that begins with {_brief(deep[0])}. See --help for the options.")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        # The line is shown by its repr, so that a no-break space can be seen.
        found = re.search(r"at line (\d+)", str(error))
        shown = " The line is " + repr(text.split("\n")[int(found[1]) - 1][:80]) + "." if found else ""
        raise UsageError(
            f"it is not TOML: {error}.{shown} Write lines such as `lr = 0.01`, and paths in single quotes."
        ) from None


def _explain_unknown_key(key: str, value: Any, names: Collection[str]) -> str:
    if isinstance(value, dict):
        return f"there is no section [{key[:80]}]. Write all options at the top, without a heading."
    word = key.lower().replace("-", "_").strip("_")
    if flag := _launcher_flag(word):
        return f"{key} is no option of the recipe, but of the command that starts it. Give {flag} on the command line."
    return f"there is no option {_brief(key)}. {_suggestion(word, names) or 'See --help for the options.'}"


def _launcher_flag(word: str) -> str | None:
    if word in ("n", "workers", "nproc", "nproc_per_node"):
        return "-n"
    flags = ["--config"]
    for add in (host_flags.add, host_flags.add_max_restarts):
        add(lambda name, *_, **__: flags.append(name))
    flag = "--" + word.replace("_", "-")
    return flag if flag in flags else None


def _checked(key: str, value: Any, kind: Any) -> Any:
    if typing.get_origin(kind) in (types.UnionType, typing.Union):  # TOML has no None: the key is left out.
        kind = next(member for member in typing.get_args(kind) if member is not types.NoneType)
    if typing.get_origin(kind) is tuple:
        items = value if isinstance(value, list) else [value]
        return tuple(_checked(key, item, typing.get_args(kind)[0]) for item in items)
    if typing.get_origin(kind) is Literal:
        choices = typing.get_args(kind)
        if value in choices:
            return value
        hint = _suggestion(str(value), choices)
        raise UsageError(f"{key} is {_brief(value)}. Choose one of {', '.join(choices)}. {hint}".strip())
    if kind is Path and isinstance(value, str):
        if control := re.search(r"[\x00-\x1f]", value):
            raise UsageError(
                f"{key} has the control character {control[0]!r} in its path, since a backslash between double quotes "
                "begins an escape. Write the path with forward slashes."
            )
        return Path(os.path.expanduser(value))
    if kind is int and isinstance(value, float) and value.is_integer():  # Such as 1e5.
        return int(value)
    if type(value) is kind or (kind is float and type(value) is int and abs(value) < 1 << 64):
        return kind(value)
    raise UsageError(f"{key} is {_brief(value)}, but has to be {_TYPE_NAMES[kind]}.")


def _suggestion(word: str, choices: Collection[str]) -> str:
    """Suggest only what is the same word: abbreviated, written out, or with a slip of the finger."""
    word = re.sub(r"^(n|num|max)_", "", word.lower())
    initials = "".join(part[:1] for part in word.split("_"))  # learning_rate is lr.
    alike = [name for name in choices if abs(len(name) - len(word)) <= 2 and _digits(name) == _digits(word)]
    near = (
        [name for name in choices if name in (word, initials)]
        or difflib.get_close_matches(word, alike, n=1, cutoff=0.8)
        or [name for name in choices if len(word) > 2 and name.startswith(word)]
    )
    return f"Did you mean {' or '.join(map(repr, near))}?" if near else ""


def _digits(word: str) -> str:
    return re.sub(r"\D", "", word)


def _brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
