"""Optimizers of which each worker keeps and updates one slice."""

from abreast.sharding.shards import Shards

__all__ = ["Shards"]
