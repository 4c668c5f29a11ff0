"""Continues text with a trained model: greedily, by sampling, or by beam search."""

import codecs
import heapq
import re
from collections import OrderedDict
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abreast.recipes.code.tokens import BOUNDARY, Tokenizer

Tokens = tuple[int, ...]

_PROMPT_CHARACTERS = 1 << 16
_REMEMBERED = 48
_LOOK_BACK = 32
_LAST_LINE = re.compile(r".*\S(?=\n)", re.DOTALL)


class Predictor:
    """The next token's log-probabilities. Recent states are kept, so a text that grows costs only its new tokens."""

    def __init__(self, model: nn.Module, length: int) -> None:
        self._model = model
        self._length = length
        self._device = next(model.parameters()).device
        self._recent: OrderedDict[Tokens, tuple[Tensor, Any]] = OrderedDict()

    @torch.no_grad()
    def after(self, tokens: Tokens) -> Tensor:
        # The model sees at most the length that it was trained on. Each move of that window voids the states.
        jump = max(1, self._length // 4)
        window = tokens[max(0, -((self._length - len(tokens)) // jump)) * jump :]
        ends = range(len(window), max(0, len(window) - _LOOK_BACK), -1)
        known = next((end for end in ends if window[:end] in self._recent), 0)
        if known:
            self._recent.move_to_end(window[:known])
        if known < len(window):
            state = self._recent[window[:known]][1] if known else None
            logits, state = self._model(torch.tensor([window[known:]], device=self._device), state)
            self._recent[window] = logits[0, -1].float().log_softmax(0).cpu(), state
            if len(self._recent) > _REMEMBERED:
                self._recent.popitem(last=False)
        return self._recent[window][0]


class Guess(NamedTuple):
    """One way to go on from the prompt."""

    tokens: Tokens
    """The prompt's too."""
    added: bytes
    score: float
    """A log-probability, counted from the same place for all guesses."""
    steps: int = 1

    @property
    def has_ended(self) -> bool:
        return self.tokens[-1] == BOUNDARY

    @property
    def text(self) -> str:
        """Without a last character that is not whole yet."""
        return codecs.getincrementaldecoder("utf-8")("replace").decode(self.added)


class Completer:
    """The model has to be in eval mode. A completion ends early where the model ends the file."""

    def __init__(self, model: nn.Module, tokenizer: Tokenizer, length: int) -> None:
        self._predictor = Predictor(model, length)
        self._tokenizer = tokenizer
        self._encode_lines = lru_cache(maxsize=1)(tokenizer.encode)
        self._extending: dict[bytes, list[int]] = {}
        """For each beginning of a token, the tokens that go on from it."""
        for token, piece in enumerate(tokenizer.pieces):
            for end in range(1, len(piece)):
                self._extending.setdefault(piece[:end], []).append(token)
        self._longest = max(map(len, tokenizer.pieces))

    def greedy(self, prompt: str, tokens: int) -> str:
        return ["", *islice(self.grow(prompt), tokens)][-1]

    def grow(self, prompt: str) -> Iterator[str]:
        """The greedy completion, after each token."""
        guess = self._first(prompt, 1)[0]
        while not guess.has_ended:
            yield guess.text
            guess = self._next(guess, 1)[0]

    def sample(self, prompt: str, tokens: int, temperature: float, top_p: float, seed: int) -> str:
        """From the likeliest tokens that together have the probability `top_p`."""
        generator, everything = torch.Generator().manual_seed(seed), len(self._tokenizer.pieces)

        def draw(scores: Tensor) -> int:
            chances, order = ((scores.double() - scores.max()) / temperature).softmax(0).sort(descending=True)
            chances[chances.cumsum(0) - chances >= top_p] = 0
            return int(order[chances.multinomial(1, generator=generator)])

        guesses = self._first(prompt, everything)
        guess = guesses[draw(torch.tensor([guess.score for guess in guesses]))]
        while guess.steps < tokens and not guess.has_ended:
            guess = self._extend(guess, draw(self._predictor.after(guess.tokens)), 0.0)
        return guess.text

    def beam(self, prompt: str, tokens: int, beams: int) -> str:
        """Guesses are ranked by their score for each token, or one that ends at once would beat all others."""
        guesses = self._first(prompt, beams)
        for _ in range(tokens - 1):
            longer = (one for guess in guesses for one in ([guess] if guess.has_ended else self._next(guess, beams)))
            guesses = heapq.nlargest(beams, longer, key=lambda guess: guess.score / guess.steps)
        return guesses[0].text

    def _first(self, prompt: str, count: int) -> list[Guess]:
        """The best first steps. The prompt may end inside a token, so its last ones are open to change.

        After `ret`, a new token competes with `return` in place of the tokens of `ret`.
        """
        tokens, pieces = self._encode(prompt), self._tokenizer.pieces
        tails = {len(tokens): b""}
        for place in range(len(tokens) - 1, 0, -1):
            if len(tail := pieces[tokens[place]] + tails[place + 1]) >= self._longest:
                break
            tails[place] = tail
        first = min(place for place, tail in tails.items() if not tail or tail in self._extending)
        guesses, so_far = [], 0.0
        for place in range(first, len(tokens) + 1):
            scores, tail = self._predictor.after(tokens[:place]), tails[place]
            allowed = (
                torch.tensor(self._extending.get(tail, []), dtype=torch.long) if tail else torch.arange(len(pieces))
            )
            best = allowed[scores[allowed].topk(min(count, len(allowed))).indices]
            for token, score in zip(best.tolist(), scores[best].tolist(), strict=True):
                guesses.append(Guess((*tokens[:place], token), pieces[token][len(tail) :], so_far + score))
            so_far += float(scores[tokens[place]]) if tail else 0.0
        return heapq.nlargest(count, guesses, key=lambda guess: guess.score)

    def _next(self, guess: Guess, count: int) -> list[Guess]:
        scores, tokens = self._predictor.after(guess.tokens).topk(min(count, len(self._tokenizer.pieces)))
        return [self._extend(guess, *pair) for pair in zip(tokens.tolist(), scores.tolist(), strict=True)]

    def _extend(self, guess: Guess, token: int, score: float) -> Guess:
        added = guess.added + self._tokenizer.pieces[token]
        return Guess((*guess.tokens, token), added, guess.score + score, guess.steps + 1)

    def _encode(self, prompt: str) -> Tokens:
        """No token crosses the end of a line's text, so while someone types, the lines before are encoded once."""
        prompt = prompt[-_PROMPT_CHARACTERS:]
        cut = found.end() if (found := _LAST_LINE.match(prompt)) else 0
        return (BOUNDARY, *self._encode_lines(prompt[:cut]), *self._tokenizer.encode(prompt[cut:]))
