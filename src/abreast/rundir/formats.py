"""What all files of a run's folder have in common: their names, their version, and strict JSON."""

import argparse
import contextlib
import dataclasses
import enum
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from abreast.errors import refuse_newer

FORMAT = 1
FORMAT_WITH_BASE = 2
"""Only a checkpoint that has a base is in this format, so that earlier versions can open all others."""
RUN, SUMMARY = "run.json", "summary.json"
HISTORY, LAYERS, TIMING = "history.jsonl", "layers.jsonl", "timing.jsonl"
DIGESTS = "digests.bin"
EVENTS, CHECKPOINTS = "tensorboard", "checkpoints"


JsonObject = dict[str, Any]


class DamageError(Exception):
    """A file does not hold what it should. The message names the file and the fault."""


def read_json(path: Path) -> JsonObject | None:
    """Return the object in a JSON file, or None if there is no such file."""
    try:
        document = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, RecursionError) as error:
        raise DamageError(f"{path} is damaged: {error}.") from None
    if not isinstance(document, dict):
        raise DamageError(f"{path} is damaged: it does not hold a JSON object.")
    return document


def read_document(path: Path) -> JsonObject:
    """Read run.json or summary.json. A missing or damaged file counts as empty, but a newer format is refused."""
    with contextlib.suppress(DamageError):
        document = read_json(path) or {}
        refuse_newer(document.get("format"), FORMAT, path)
        return document
    return {}


def plain(value: Any) -> Any:
    """Convert a value to what strict JSON can hold. NaN, infinities and unknown types become text."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, enum.Enum):
        return plain(value.value)
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, argparse.Namespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return plain(value.tolist()) if hasattr(value, "tolist") else str(value)
