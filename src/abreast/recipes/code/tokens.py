"""Text as tokens: bytes, and merges of bytes that BPE has learnt."""

import json
from collections.abc import Iterable
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

BYTES = 256
MAX_VOCABULARY = 1 << 16
BOUNDARY = 0
"""The token between files. It is the byte 0, which no source holds."""

# No token crosses these pieces: a word with one sign before it, digits, signs, or space such as an indented newline.
# Their lengths are bounded because BPE takes quadratic time in them.
_PIECES = r"[^\n\p{L}\p{N}]?\p{L}{1,32}|\p{N}{1,3}| ?[^\s\p{L}\p{N}]{1,32}|\s{1,64}"

# The library writes bytes as characters: a visible Latin-1 one as itself, and the rest in order from U+0100.
_VISIBLE = [byte for byte in range(BYTES) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(BYTES + number): byte for number, byte in enumerate(sorted(set(range(BYTES)) - set(_VISIBLE)))
}


def learn(texts: Iterable[str], vocabulary: int) -> str:
    """A tokenizer in the library's JSON, numbered so that each byte is its own token."""
    learner = _byte_level(tokenizers.models.BPE())
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocabulary, min_frequency=2, initial_alphabet=list(_BYTE_OF), show_progress=False
    )
    learner.train_from_iterator(texts, trainer)
    document = json.loads(learner.to_str())
    learnt = document["model"]["vocab"]
    document["model"]["vocab"] = {piece: _BYTE_OF.get(piece, number) for piece, number in learnt.items()}
    return json.dumps(document)


def _byte_level(model: Any) -> Any:
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(_PIECES), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer


class Tokenizer:
    def __init__(self, definition: str | None = None) -> None:
        """Without a definition from `learn`, tokens are bytes."""
        self.definition = definition
        self._bpe = tokenizers.Tokenizer.from_str(definition) if definition else None
        numbers = self._bpe.get_vocab() if self._bpe else _BYTE_OF
        self.pieces = [bytes(map(_BYTE_OF.__getitem__, piece)) for piece in sorted(numbers, key=numbers.__getitem__)]
        """Each token's bytes. The boundary has none."""
        self.pieces[BOUNDARY] = b""

    def encode(self, text: str) -> list[int]:
        return list(self._bpe.encode(text).ids if self._bpe else text.encode())

    def encode_each(self, texts: list[str]) -> list[list[int]]:
        """On all cores."""
        return [one.ids for one in self._bpe.encode_batch_fast(texts)] if self._bpe else list(map(self.encode, texts))
