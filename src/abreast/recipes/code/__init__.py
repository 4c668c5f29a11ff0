from abreast.recipes.code.training import Config, train

__all__ = ["Config", "train"]
