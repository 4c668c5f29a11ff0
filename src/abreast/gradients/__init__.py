"""Adds up the micro-batches' gradients in the plan's order."""

from abreast.gradients.accumulator import Accumulator
from abreast.gradients.slots import Slots

__all__ = ["Accumulator", "Slots"]
