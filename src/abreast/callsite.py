"""Finds the user's own line in a stack that also runs through abreast, torch and Python."""

import os
import sysconfig
import traceback
from collections.abc import Sequence

PACKAGE = os.path.dirname(__file__) + os.sep
_RECIPES = PACKAGE + "recipes" + os.sep
_GENERATED = ("<frozen", "<string>")
_LIBRARIES = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})


def is_own(filename: str) -> bool:
    """Whether a file is abreast's machinery. The recipes count as users' code."""
    return filename.startswith(PACKAGE) and not filename.startswith(_RECIPES)


def blame(stack: Sequence[traceback.FrameSummary]) -> traceback.FrameSummary | None:
    """The innermost frame of the user's code, or failing that of a library other than this one."""
    outside = [frame for frame in stack if not is_own(frame.filename) and not frame.filename.startswith(_GENERATED)]
    users = [frame for frame in outside if not frame.filename.startswith(_LIBRARIES)]
    candidates = users or outside
    return candidates[-1] if candidates else None


def describe(frame: traceback.FrameSummary | None) -> str:
    """A frame as 'train.py:12', relative to the working directory where it lies inside it."""
    if frame is None:
        return "an unknown line"
    return f"{frame.filename.removeprefix(os.getcwd() + os.sep)}:{frame.lineno}"


def here() -> str:
    """The user's line that led to this call."""
    return describe(blame(traceback.extract_stack()))
