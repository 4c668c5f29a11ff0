from abreast.recipes.code.config import PRESETS, Config
from abreast.recipes.code.training import train

__all__ = ["PRESETS", "Config", "train"]
