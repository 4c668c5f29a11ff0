"""Simulates typing files with suggestions, and counts the keys.

A suggestion is the greedy completion up to the next word boundary. If it is exactly what comes next,
one key accepts it. Otherwise one character is typed, and a new one is made.
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from abreast.recipes.code.completer import Completer
from abreast.recipes.code.sources import Source

_TO_WORD_BOUNDARY = re.compile(r"\w+|\W*")
_SUGGESTED_TOKENS = 64
_PASSAGE_BYTES = 500


class Passage(NamedTuple):
    """The lines of a file that begin in one stretch of it."""

    source: Source
    part: int
    parts: int

    def read(self) -> tuple[str, str]:
        """The text before it, and its own. Each ends before a newline, which is typed with the next line's indent."""
        text = self.source.read()

        def cut(part: int) -> int:
            return part and (text.index("\n", len(text) * part // self.parts) if part < self.parts else len(text))

        return text[: cut(self.part)], text[cut(self.part) : cut(self.part + 1)]


def passages(sources: Sequence[Source], characters: int | None) -> list[Passage]:
    """All, or evenly spaced ones that have about that many characters."""
    counts = [math.ceil(source.nbytes / _PASSAGE_BYTES) for source in sources]
    every = math.ceil(sum(source.nbytes for source in sources) / characters) if characters else 1
    each = (Passage(source, part, n) for source, n in zip(sources, counts, strict=True) for part in range(n))
    return list(islice(each, 0, None, every))


def count_keys(completer: Completer, before: str, text: str) -> int:
    return sum(1 for _ in strokes(completer, before, text))


def strokes(completer: Completer, before: str, text: str) -> Iterator[str]:
    """What each key adds."""
    done = 0
    while done < len(text):
        stroke = _accepted(completer.grow(before + text[:done]), text[done:]) or text[done]
        done += len(stroke)
        yield stroke


def _accepted(completions: Iterable[str], wanted: str) -> str:
    """The suggestion, if it is right. One that has gone wrong is not worked out to its end."""
    suggestion = ""
    for completion in islice(completions, _SUGGESTED_TOKENS):
        suggestion = _TO_WORD_BOUNDARY.findall(completion)[0]
        if not wanted.startswith(suggestion):
            return ""
        if suggestion != completion:
            break
    return suggestion
