"""The files of a run: its history and its summary."""

import argparse
import dataclasses
import json
import math
import os
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from abreast.errors import UsageError, notify

FORMAT = 1
_HISTORY, _SUMMARY = "history.jsonl", "summary.json"


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser().absolute()
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            self._set_earlier_run_aside()
            self._history = (self._path / _HISTORY).open("w", encoding="utf-8", buffering=1)
        except OSError as error:
            reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise UsageError(f"The run cannot be written to {path}: {reason}. Choose another folder.") from None

    def _set_earlier_run_aside(self) -> None:
        files = [self._path / name for name in (_HISTORY, _SUMMARY)]
        if earlier := [file for file in files if file.exists() and file.stat().st_size]:
            aside = next(path for number in count(1) if not (path := self._path / f"earlier-{number}").exists())
            aside.mkdir()
            for file in earlier:
                file.rename(aside / file.name)
            notify(f"the folder held an earlier run, whose files are now in {aside}")

    def append(self, step: int, values: Mapping[str, float | str]) -> None:
        self._history.write(json.dumps({"step": step, "values": _plain(values)}) + "\n")

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        draft = self._path / f".{_SUMMARY}.draft"
        draft.write_text(json.dumps(_plain({"format": FORMAT, **summary}), indent=2) + "\n", encoding="utf-8")
        draft.replace(self._path / _SUMMARY)

    def close(self) -> None:
        self._history.close()


def _plain(value: Any) -> Any:
    """As strict JSON has it, which has no number for NaN or infinity."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, argparse.Namespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return _plain(value.tolist()) if hasattr(value, "tolist") else str(value)
