"""What is computed, in which order and by whom: pure functions, with no torch and no state."""

from abreast.plan.hosts import Hosts, split_by_host
from abreast.plan.order import Order
from abreast.plan.tree import Plan, Share, make_plan

__all__ = ["Hosts", "Order", "Plan", "Share", "make_plan", "split_by_host"]
