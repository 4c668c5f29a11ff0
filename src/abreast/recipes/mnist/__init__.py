from abreast.recipes.mnist.training import Config, train

__all__ = ["Config", "train"]
