"""Suggests what comes next while someone types, and completes a prompt, from the model and the file together."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

from abreast.recipes.code.completer import Completer, whole_characters
from abreast.recipes.code.mixture import IS_WORD, Mixture
from abreast.recipes.code.next_byte import ByteModel
from abreast.recipes.code.tokens import BOUNDARY

_LONGEST_SUGGESTION = 24  # In bytes. It bounds the time that one takes.
_KEYS_SAVED_BY_A_BYTE = 0.6
_LOOP_CHARACTERS = 20


class Suggester:
    def __init__(self, completer: Completer) -> None:
        self._tokenizer = completer.tokenizer
        self._mixture = Mixture(ByteModel(completer))
        # After a key, the text is often one that the last suggestion has looked at.
        self._likeliest = lru_cache(4 * _LONGEST_SUGGESTION)(self._likeliest_byte)

    def suggest(self, prompt: str, *, one_word: bool = False) -> str:
        """Goes on for as long as that is likely to pay. With `one_word`, it ends at the next word boundary at most.

        One more byte saves a fraction of a key if it is right. If it is wrong, all before it has to be typed.
        """
        added, last_boundary = b"", 0
        for byte, chance in self._greedy(prompt):
            if added and IS_WORD[byte] != IS_WORD[added[-1]]:
                last_boundary = len(added)
            pays = chance * _KEYS_SAVED_BY_A_BYTE >= (1 - chance) * (len(added) - 1)
            if not pays or len(added) == _LONGEST_SUGGESTION or (one_word and last_boundary):
                return whole_characters(added[: last_boundary or None])
            added += bytes([byte])
        return whole_characters(added)

    def complete(self, prompt: str, tokens: int) -> str:
        """The likeliest bytes, one by one, up to that many tokens. It stops where it would repeat itself."""
        added, text = b"", ""
        for byte, _ in islice(self._greedy(prompt), tokens * max(map(len, self._tokenizer.pieces)) + _LOOP_CHARACTERS):
            added += bytes([byte])
            text = whole_characters(added)
            # It looks a little further than it has to, to see a loop that begins near the end.
            if before_loop(text) != text or len(self._tokenizer.encode(text)) > tokens + _LOOP_CHARACTERS:
                break
        kept = self._tokenizer.encode(before_loop(text))[:tokens]
        return whole_characters(b"".join(self._tokenizer.pieces[token] for token in kept))

    def _greedy(self, prompt: str) -> Iterator[tuple[int, float]]:
        text = prompt.encode()
        while (likeliest := self._likeliest(text))[0] != BOUNDARY:
            yield likeliest
            text += bytes(likeliest[:1])

    def _likeliest_byte(self, text: bytes) -> tuple[int, float]:
        chances = self._mixture.chances(text)
        return int(chances.argmax()), float(chances.max())


def before_loop(completion: str) -> str:
    """Cuts a completion where it begins to say again what it has said. White space does not count."""
    places = [place for place, character in enumerate(completion) if not character.isspace()]
    dense, seen = "".join(completion.split()), set()
    for start in range(len(dense) - _LOOP_CHARACTERS + 1):
        if (stretch := dense[start : start + _LOOP_CHARACTERS]) in seen:
            return completion[: places[start]].rstrip()
        seen.add(stretch)
    return completion
