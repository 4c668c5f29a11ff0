"""Where recipes keep what they can make or fetch again."""

import os
from pathlib import Path


def cache_folder(recipe: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "abreast" / recipe
