"""Mixes the model's chances for the next byte with what followed the same bytes earlier in the file.

A small model sees only its window, and is poor at copying a name even from there. The file has no such trouble.
"""

import math

import numpy as np
from numpy.typing import NDArray

from abreast.recipes.code.next_byte import ByteModel, Chances
from abreast.recipes.code.tokens import BYTES

Places = NDArray[np.intp]

IS_WORD = np.array([chr(byte).isalnum() or byte == ord("_") or byte > 127 for byte in range(BYTES)])
WEIGHTS = np.array([0.97, -0.09, 0.35, 0.82, 1.05, 1.56, 0.81, 1.38])
"""One for each row of `evidence`. `benchmarks/autocomplete.py --fit` finds them, on the training files."""

_FILE_BYTES = 1 << 16
_MATCH_LENGTHS = (2, 4, 8, 18)
_LONGEST_MATCH = 28
_NEAR = 100  # A place this many bytes back counts half as much as the nearest.


class Mixture:
    def __init__(self, model: ByteModel) -> None:
        self._model = model

    def chances(self, text: bytes) -> Chances:
        scores = WEIGHTS @ self.evidence(text)
        odds = np.exp(scores - scores.max())
        return np.asarray(odds / odds.sum())

    def evidence(self, text: bytes) -> NDArray[np.float64]:
        """Rows with a number for each byte: two from the model, and the others from the file."""
        earlier = np.frombuffer(text[-_FILE_BYTES:], np.uint8)
        matches, of_word = _matches(earlier)
        by_length = [matches[length - 1] if length <= len(matches) else of_word[:0] for length in _MATCH_LENGTHS]
        of_file = [_shares(earlier, places) for places in (*by_length, *(matches[-1:] or [of_word[:0]]), of_word)]
        logs = np.log(self._model.chances(text) + 1e-7)
        # With the second row, the model counts less beside a long match.
        return np.stack([logs, logs * math.log1p(len(matches)), *of_file])


def _matches(text: NDArray[np.uint8]) -> tuple[list[Places], Places]:
    """The earlier places that follow the text's last 1, 2, ... bytes, and those that follow its unfinished word.

    A run of one byte counts as one, and has to match whole. Or else each indent would predict one more space.
    """
    end = len(text)
    run = _count_last(text[-200:] == text[-1:])
    word = _count_last(IS_WORD[text[-_LONGEST_MATCH:]])
    places, matches, of_word = np.arange(1, end), [], np.zeros(0, np.intp)
    for back in range(1, min(end, run + _LONGEST_MATCH - 1) + 1):
        places = places[places >= back]
        places = places[text[places - back] == text[-back]]
        if back == run:
            places = places[(places == back) | (text[places - back - 1] != text[-1])]
        if not len(places):
            break
        if back >= run:
            matches.append(places)
        if back == word:
            of_word = places[(places == back) | ~IS_WORD[text[places - back - 1]]]
    return matches, of_word


def _count_last(flags: NDArray[np.bool_]) -> int:
    return len(flags) if flags.all() else int(flags[::-1].argmin())


def _shares(text: NDArray[np.uint8], places: Places) -> NDArray[np.float64]:
    """Which bytes stand at those places. The shares add up to less than 1 if the places are few and far back."""
    votes = np.bincount(text[places], 1 / (len(text) - places + _NEAR), BYTES)
    return np.asarray(votes / (votes.sum() + 1e-4))
