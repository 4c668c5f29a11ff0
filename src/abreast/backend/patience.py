"""How long a collective waits for the other members."""

from datetime import timedelta
from typing import Any


class Patience:
    """Is asked only during a long wait, so that a quick call pays nothing for its timeout."""

    def __init__(self, gloo: Any) -> None:
        self.options: Any = None
        """Those of the running call."""
        # torch gives a later timeout to the backend alone, which TORCH_DISTRIBUTED_DEBUG=DETAIL wraps.
        self._defaults = getattr(gloo, "wrapped_pg", gloo).options

    @property
    def default(self) -> timedelta:
        timeout: timedelta = self._defaults._timeout
        return timeout

    def __call__(self) -> float:
        own: timedelta = self.options.timeout
        return (own if own > timedelta(0) else self.default).total_seconds()
