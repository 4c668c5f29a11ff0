"""Turns a model of tokens into chances for the next byte, which can be mixed with those from any other source."""

import codecs

import numpy as np
from numpy.typing import NDArray

from abreast.recipes.code.completer import Completer
from abreast.recipes.code.tokens import BOUNDARY, BYTES

Chances = NDArray[np.float64]
"""One for each byte. The byte 0 stands for the end of the file."""

_NEGLIGIBLE = 1e-2
_BYTES_FOR_A_TOKEN = 6
_CUT_BYTES = 2048


class ByteModel:
    def __init__(self, completer: Completer) -> None:
        self._completer = completer
        self._pieces = completer.tokenizer.pieces
        self._continuations: dict[bytes, tuple[NDArray[np.intp], NDArray[np.intp]]] = {}

    def chances(self, text: bytes) -> Chances:
        """The text may end inside a token. So this adds up over the places at which the next byte's token may begin."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # Encoding all of a long file would take too long. The cut seldom moves, since that voids the model's states.
        excess = max(0, len(text) - _BYTES_FOR_A_TOKEN * self._completer.predictor.length)
        whole = decoder.decode(text[excess - excess % _CUT_BYTES :])
        tokens = (*self._completer.encode(whole), *decoder.getstate()[0])  # Each byte is its own token too.
        total, chance_of_prefix = np.zeros(BYTES), 1.0
        for position, tail in self._completer.open_tails(tokens):
            if chance_of_prefix < _NEGLIGIBLE * total.sum():  # Each place costs a call of the model.
                break
            of_tokens = np.exp(self._completer.predictor.log_probs(tokens[:position]).numpy(), dtype=np.float64)
            longer, next_bytes = self._continuing(tail)
            total += chance_of_prefix * np.bincount(next_bytes, of_tokens[longer], BYTES)
            chance_of_prefix *= of_tokens[tokens[position]] if tail else 0
        return total / (total.sum() or 1)

    def _continuing(self, tail: bytes) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The tokens that begin with `tail` and are longer, and the byte that follows it in each."""
        if tail not in self._continuations:
            tokens = self._completer.tokens_beginning_with(tail)
            next_bytes = [self._pieces[token][len(tail)] if token != BOUNDARY else BOUNDARY for token in tokens]
            self._continuations[tail] = np.array(tokens, np.intp), np.array(next_bytes, np.intp)
        return self._continuations[tail]
