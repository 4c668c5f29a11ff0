"""A script or module as a worker's whole program, run as `python` would run it."""

import builtins
import os
import runpy
import sys
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from types import ModuleType


@dataclass(frozen=True)
class Script:
    target: str
    arguments: tuple[str, ...]
    is_module: bool = False

    def __call__(self) -> None:
        # A real `__main__` that lasts until exit: pickle and multiprocessing look classes up in it.
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main)["__builtins__"] = builtins
        sys.argv = [self.target, *self.arguments]
        if not sys.flags.safe_path:
            sys.path[0] = os.getcwd() if self.is_module else os.path.dirname(os.path.realpath(self.target))
        if self.is_module:
            runpy._run_module_as_main(self.target)  # type: ignore[attr-defined]  # What `python -m` calls.
            return
        path = main.__file__ = os.path.abspath(self.target)
        loader = main.__loader__ = SourceFileLoader("__main__", path)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
