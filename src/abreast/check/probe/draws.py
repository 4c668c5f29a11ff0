"""Finds out which of the user's lines draw random numbers, and from which state.

For a few steps, it traces the script and looks at the generators between its lines. Wrapping torch's
functions instead would break TorchScript, and miss the methods of generators.
"""

import linecache
import os
import random
import re
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, Literal

import numpy as np
import torch

from abreast import callsite
from abreast.check.probe import journal
from abreast.check.probe.hooks import guarded
from abreast.check.records import Draw, Unseen
from abreast.data.generators import private_generators, state_of
from abreast.uncompiled import uncompiled

_SECONDS = 0.5
"""The longest that one stretch is traced."""
_MOST_DRAWS = 24
_MOST_PRIVATE = 6
_SEEDING = re.compile(r"seed|set_state|setstate|rng_state|fork_rng", re.IGNORECASE)
_DROPOUT = re.compile(r"drop|attention|_VF\.(lstm|gru|rnn)|stochastic_depth", re.IGNORECASE)
_CHOICE = re.compile(r"randperm|randint|randrange|integers|choice|shuffle|permutation|multinomial|\.sample\(|random_\(")
_SHAPED = re.compile(r"_like\(|\.shape|\.size\(")
_LOADER = os.path.join("torch", "utils", "data", "")


class Spy:
    def __init__(self, is_in_forward: Callable[[], bool]) -> None:
        self._is_in_forward = is_in_forward
        self._readers: dict[str, Callable[[], int]] = {}
        self._states: list[int] = []
        self._running: tuple[FrameType, int, bool] | None = None
        """The frame and the line that have run since the last look, and whether that was in a forward pass."""
        self._fetch: int | None = None
        self._until, self._left = 0.0, 0
        self._is_on = False
        os.register_at_fork(after_in_child=self.stop)

    def follow_loop(self) -> None:
        """Until `stop`."""
        frames = [frame for frame in _stack(sys._getframe()) if callsite.is_users(frame.f_code.co_filename)]
        owners = {name: value for frame in frames for name, value in {**frame.f_globals, **frame.f_locals}.items()}
        self._start(private_generators({name: one for name, one in owners.items() if name[:2] != "__"}, 1))
        for frame in frames if self._is_on else ():
            frame.f_trace = self._trace

    @contextmanager
    def paused(self) -> Iterator[None]:
        """So that the probes, and the samplers whose draws the ranks are meant to share, are not traced."""
        if not self._is_on:
            yield
            return
        sys.settrace(None)
        self._is_on, saved = False, (self._readers, self._until, self._left)
        try:
            yield
        finally:
            self._readers, self._until, self._left = saved
            self._resume()

    @contextmanager
    def following_fetch(self, loader_pass: int, owners: dict[str, Any]) -> Iterator[None]:
        self._fetch = loader_pass
        self._start(private_generators(owners))
        try:
            yield
        finally:
            self.stop()
            self._fetch = None

    def _start(self, private: dict[str, Any]) -> None:
        if sys.gettrace() is not None:
            if not self._is_on:
                journal.write_once(Unseen(("same-randomness",), "a debugger or a coverage tool traces the script"))
            return
        self._readers = {
            "torch": partial(_digest, torch.default_generator),
            "NumPy": lambda: zlib.crc32((state := np.random.get_state(legacy=True))[1].data, state[2]),  # type: ignore[index]
            "random": lambda: hash(random.getstate()[1]),
        }
        if torch.cuda.is_initialized():
            self._readers["torch.cuda"] = partial(_digest, torch.cuda.default_generators[torch.cuda.current_device()])
        distinct = {id(generator): (path, generator) for path, generator in reversed(private.items())}
        for path, generator in list(distinct.values())[:_MOST_PRIVATE]:
            self._readers[f"the generator {path}"] = partial(_digest, generator)
        self._until, self._left = time.monotonic() + _SECONDS, _MOST_DRAWS
        self._resume()

    def _resume(self) -> None:
        self._states, self._running, self._is_on = self._read(), None, True
        sys.settrace(self._trace)

    def stop(self) -> None:
        if self._is_on:
            sys.settrace(None)
            self._is_on, self._running = False, None

    def _read(self) -> list[int]:
        return [read() for read in self._readers.values()]

    @uncompiled
    def _trace(self, frame: FrameType, event: str, _argument: object) -> Any:
        if not self._is_on or callsite.is_own(frame.f_code.co_filename):
            return None
        self._look(frame.f_back if event == "return" else frame)
        return self._trace

    @guarded("same-randomness")
    def _look(self, next_to_run: FrameType | None) -> None:
        states = self._read()
        if states != self._states and self._running is not None:
            for name, before, after in zip(self._readers, self._states, states, strict=True):
                if before != after:
                    self._note(name, (before, after), *self._running)
        self._states = states
        self._running = next_to_run and (next_to_run, next_to_run.f_lineno, self._is_in_forward())
        if self._left <= 0 or time.monotonic() > self._until:
            self.stop()

    def _note(self, generator: str, states: tuple[int, int], frame: FrameType, line: int, in_forward: bool) -> None:
        stack = list(_stack(frame))
        inner = stack[: next((at for at, one in enumerate(stack) if callsite.is_users(one.f_code.co_filename)), 0) + 1]
        lines = [(one.f_code.co_filename, line if one is frame else one.f_lineno) for one in inner]
        code = " ".join(linecache.getline(*place).partition("#")[0] for place in lines)
        if _SEEDING.search(code.replace("seed)", "")) or (self._fetch is None and any(_LOADER in f for f, _ in lines)):
            return
        self._left -= 1
        where: Literal["fetch", "forward", "loop"] = "forward" if in_forward else "loop"
        where = where if self._fetch is None else "fetch"
        site = lines[-1] if callsite.is_users(lines[-1][0]) else None
        # A forked loader's stack goes on into its parent's, whose line only opened the loader.
        if where == "fetch" and any(_LOADER in filename for filename, _ in lines):
            site = None
        journal.write(Draw(site, generator, states, _what(code, where), where, self._fetch))


def _what(code: str, where: str) -> Literal["dropout", "choice", "noise", "shaped noise"]:
    if where == "forward" and _DROPOUT.search(code):
        return "dropout"
    return "choice" if _CHOICE.search(code) else "shaped noise" if _SHAPED.search(code) else "noise"


def _digest(generator: Any) -> int:
    return zlib.crc32(state_of(generator))


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Innermost first."""
    while frame is not None:
        yield frame
        frame = frame.f_back
