"""Turns a data set into each worker's micro-batches."""

from abreast.data.feed import Feed, Portion
from abreast.data.loaders import portions

__all__ = ["Feed", "Portion", "portions"]
