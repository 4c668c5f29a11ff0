"""Stops in pdb at the next line of the user's own code."""

import pdb
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from abreast._utils import callsite


class _Debugger(pdb.Pdb):
    on_quit: Callable[[], None]

    def set_quit(self) -> None:
        """The usual exception would look like a failure of the script."""
        self.on_quit()


def stop_at_next_line(on_quit: Callable[[], None]) -> None:
    """`set_trace` alone would stop inside abreast, which has yet to hand the script a micro-batch."""

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        if not callsite.is_users(frame.f_code.co_filename):
            return None
        if event != "line":
            return trace
        debugger = _Debugger(skip=["abreast.engine.*", "abreast.training.*", "abreast.replay.*"])
        debugger.on_quit = on_quit
        debugger.set_trace(frame)
        debugger.set_step()
        return debugger.trace_dispatch(frame, event, argument)

    frame: FrameType | None = sys._getframe()
    while frame is not None:
        frame.f_trace = trace
        frame = frame.f_back
    sys.settrace(trace)
