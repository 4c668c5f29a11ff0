"""Guesses the names of the values in a small collective, from the variables of the frames that make it."""

import math
import sys
from itertools import islice
from traceback import walk_stack
from typing import Any

import torch

from abreast._utils import callsite

_FRAMES = 16
_MOST_ENTRIES = 64


def labels_of(tensor: torch.Tensor) -> dict[str, tuple[str, ...]]:
    """By variable: its text, as for a loop over keys, or those keys of its dict under which the values stand."""
    labels: dict[str, tuple[str, ...]] = {}
    for frame, _ in islice(walk_stack(sys._getframe()), _FRAMES):
        if callsite.is_own(frame.f_code.co_filename):
            continue
        for name, value in list(frame.f_locals.items()):
            variable = f"{name} in {frame.f_code.co_name}"
            if isinstance(value, str) and len(value) < 100 and not name.startswith("__"):
                labels[variable] = (str(value),)
            elif isinstance(value, dict) and 1 < len(value) <= _MOST_ENTRIES and (keys := _keys_of(tensor, value)):
                labels[variable] = keys
    return labels


def _keys_of(tensor: torch.Tensor, table: dict[Any, Any]) -> tuple[str, ...]:
    if same := [str(key) for key, value in table.items() if value is tensor]:
        return (same[0],)
    if tensor.numel() > len(table) or tensor.is_complex():
        return ()
    numbers = {str(key): float(value) for key, value in table.items() if _is_number(value)}
    matches = [
        [key for key in numbers if math.isclose(numbers[key], one, rel_tol=1e-6)] for one in tensor.flatten().tolist()
    ]
    return tuple(keys[0] for keys in matches) if all(len(keys) == 1 for keys in matches) else ()


def _is_number(value: Any) -> bool:
    if type(value) is torch.Tensor:
        return value.numel() == 1 and not value.requires_grad and not value.is_complex() and not value.is_meta
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < 1 << 63)
