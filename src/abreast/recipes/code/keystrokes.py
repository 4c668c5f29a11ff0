"""Simulates typing files with suggestions, and counts the keys.

If a suggestion is exactly what comes next, one key accepts it. Otherwise one character is typed, and a new one is made.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from abreast.recipes.code.completer import Completer
from abreast.recipes.code.sources import SourceFile

_TO_WORD_BOUNDARY = re.compile(r"\w+|\W*")
_SUGGESTED_TOKENS = 64
_PASSAGE_BYTES = 500


class Passage(NamedTuple):
    """The lines that begin in one of a file's equal parts."""

    source: SourceFile
    part: int
    parts: int

    def read(self) -> tuple[str, str]:
        """Return the text before the passage, and its own. A newline is typed with the next line's indent."""
        text = self.source.read()
        start, end = 0, len(text)
        if self.part > 0:
            start = text.index("\n", len(text) * self.part // self.parts)
        if self.part + 1 < self.parts:
            end = text.index("\n", len(text) * (self.part + 1) // self.parts)
        return text[:start], text[start:end]


def passages(sources: Sequence[SourceFile], characters: int | None) -> list[Passage]:
    """Return all passages, or evenly spaced ones that have about that many characters."""
    counts = {source: math.ceil(source.nbytes / _PASSAGE_BYTES) for source in sources}
    stride = math.ceil(sum(source.nbytes for source in sources) / characters) if characters else 1
    every = (Passage(source, part, parts) for source, parts in counts.items() for part in range(parts))
    return list(islice(every, 0, None, stride))


def strokes(completer: Completer, before: str, text: str) -> Iterator[str]:
    """Yield what each key adds, if the model alone suggests its greedy completion up to the next word boundary."""
    return strokes_with(
        lambda prompt: _accepted(completer.greedy_stream(prompt), text[len(prompt) - len(before) :]), before, text
    )


def strokes_with(suggest: Callable[[str], str], before: str, text: str) -> Iterator[str]:
    """Yield what each key adds. `suggest` is given all that stands before the cursor."""
    done = 0
    while done < len(text):
        suggestion = suggest(before + text[:done])
        stroke = suggestion if suggestion and text.startswith(suggestion, done) else text[done]
        done += len(stroke)
        yield stroke


def _accepted(completions: Iterable[str], wanted: str) -> str:
    """Return the suggestion if it is right, or else nothing. Generation stops at its first mistake."""
    suggestion = ""
    for completion in islice(completions, _SUGGESTED_TOKENS):
        suggestion = _TO_WORD_BOUNDARY.findall(completion)[0]
        if not wanted.startswith(suggestion):
            return ""
        if suggestion != completion:
            break
    return suggestion
