"""What is computed, in which order and by whom: pure functions, with no torch and no state."""

from abreast.plan.order import Order
from abreast.plan.tree import Plan, Share, make_plan

__all__ = ["Order", "Plan", "Share", "make_plan"]
