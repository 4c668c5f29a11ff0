"""Keeps a shortened run's `torch.save` from replacing the user's real checkpoints."""

import functools
import hashlib
import os
from pathlib import Path
from typing import Any

import torch


def divert(folder: Path) -> None:
    """Every process of the job finds what one has saved, under the name that it used or has renamed it to."""
    save, load = torch.save, torch.load

    def stand_in(target: Any) -> Path | None:
        if not isinstance(target, str | os.PathLike):
            return None
        return folder / hashlib.sha256(os.fsencode(os.path.abspath(target))).hexdigest()[:32]

    def saved(target: Any) -> Path | None:
        return path if (path := stand_in(target)) and path.exists() else None

    @functools.wraps(save)
    def save_aside(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        folder.mkdir(exist_ok=True)
        save(obj, stand_in(f) or f, *args, **kwargs)

    @functools.wraps(load)
    def load_saved(f: Any, *args: Any, **kwargs: Any) -> Any:
        return load(saved(f) or f, *args, **kwargs)

    def move_saved(move: Any, source: Any, target: Any, **kwargs: Any) -> None:
        move(*((path, stand_in(target)) if (path := saved(source)) else (source, target)), **kwargs)

    torch.save, torch.load = save_aside, load_saved
    os.replace, os.rename = (functools.partial(move_saved, move) for move in (os.replace, os.rename))
