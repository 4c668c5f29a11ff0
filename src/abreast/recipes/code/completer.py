"""Continues text with a trained model: greedily, by sampling, or by beam search."""

import codecs
import heapq
import math
import re
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import dropwhile, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from abreast.recipes.code.tokens import BOUNDARY, Tokenizer

Tokens = tuple[int, ...]

_PROMPT_CHARACTERS = 1 << 16
_CACHED_STATES = 48
_LOOK_BACK = 32
_WHOLE_LINES = re.compile(r".*\S(?=\n)", re.DOTALL)


class CachedPredictor:
    """Predicts the next token. It keeps the model's recent states, so a text that grows costs only its new tokens."""

    def __init__(self, model: nn.Module, length: int) -> None:
        self._model = model
        self.length = length
        self._device = next(model.parameters()).device
        self._recent: OrderedDict[Tokens, tuple[Tensor, Any]] = OrderedDict()

    @torch.no_grad()
    def log_probs(self, tokens: Tokens) -> Tensor:
        # The model sees at most the length that it was trained on. That window jumps, as each move voids the states.
        jump = max(1, self.length // 4)
        excess = max(0, len(tokens) - self.length)
        window = tokens[math.ceil(excess / jump) * jump :]
        ends = range(len(window), max(0, len(window) - _LOOK_BACK), -1)
        known = next((end for end in ends if window[:end] in self._recent), 0)
        if known:
            self._recent.move_to_end(window[:known])
        if known < len(window):
            state = self._recent[window[:known]][1] if known else None
            logits, state = self._model(torch.tensor([window[known:]], device=self._device), state)
            self._recent[window] = logits[0, -1].float().log_softmax(0).cpu(), state
            if len(self._recent) > _CACHED_STATES:
                self._recent.popitem(last=False)
        return self._recent[window][0]


class Hypothesis(NamedTuple):
    tokens: Tokens  # These include the prompt's.
    added: bytes
    score: float  # A log-probability, counted from the same position for all hypotheses.
    steps: int = 1

    @property
    def has_ended(self) -> bool:
        return self.tokens[-1] == BOUNDARY

    @property
    def text(self) -> str:
        return whole_characters(self.added)


def whole_characters(content: bytes) -> str:
    """The text, without a last character whose bytes are incomplete."""
    return codecs.getincrementaldecoder("utf-8")("replace").decode(content)


class Completer:
    """The model has to be in eval mode. A completion ends early where the model ends the file."""

    def __init__(self, model: nn.Module, tokenizer: Tokenizer, length: int) -> None:
        self.predictor = CachedPredictor(model, length)
        self.tokenizer = tokenizer
        self._encode_lines = lru_cache(maxsize=4)(tokenizer.encode)
        self._tokens_by_prefix: dict[bytes, list[int]] = {}
        for token, piece in enumerate(tokenizer.pieces):
            for end in range(1, len(piece)):
                self._tokens_by_prefix.setdefault(piece[:end], []).append(token)
        self._longest = max(map(len, tokenizer.pieces))

    def greedy(self, prompt: str, tokens: int) -> str:
        completions = list(islice(self.greedy_stream(prompt), tokens))
        return completions[-1] if completions else ""

    def greedy_stream(self, prompt: str) -> Iterator[str]:
        """Yield the greedy completion so far, after each token."""
        hypothesis = self._first(prompt, 1)[0]
        while not hypothesis.has_ended:
            yield hypothesis.text
            hypothesis = self._next(hypothesis, 1)[0]

    def sample(self, prompt: str, tokens: int, temperature: float, top_p: float, seed: int) -> str:
        """Sample from the likeliest tokens that together have the probability `top_p`."""
        generator = torch.Generator().manual_seed(seed)

        def draw(scores: Tensor) -> int:
            chances, order = ((scores.double() - scores.max()) / temperature).softmax(0).sort(descending=True)
            chances[chances.cumsum(0) - chances >= top_p] = 0
            return int(order[chances.multinomial(1, generator=generator)])

        hypotheses = self._first(prompt, len(self.tokenizer.pieces))
        hypothesis = hypotheses[draw(torch.tensor([hypothesis.score for hypothesis in hypotheses]))]
        while hypothesis.steps < tokens and not hypothesis.has_ended:
            hypothesis = self._extend(hypothesis, draw(self.predictor.log_probs(hypothesis.tokens)), 0.0)
        return hypothesis.text

    def beam(self, prompt: str, tokens: int, beams: int) -> str:
        """Hypotheses are ranked by their score per token. Otherwise one that ends at once would beat all others."""
        hypotheses = self._first(prompt, beams)
        for _ in range(tokens - 1):
            longer = [child for hypothesis in hypotheses for child in self._next(hypothesis, beams)]
            hypotheses = heapq.nlargest(beams, longer, key=lambda hypothesis: hypothesis.score / hypothesis.steps)
        return hypotheses[0].text

    def open_tails(self, tokens: Tokens) -> list[tuple[int, bytes]]:
        """The positions from the first at which a longer token could stand, each with the bytes from there on."""
        tails = [(len(tokens), b"")]
        for position in range(len(tokens) - 1, 0, -1):
            tail = self.tokenizer.pieces[tokens[position]] + tails[0][1]
            if len(tail) >= self._longest:
                break
            tails.insert(0, (position, tail))
        return list(dropwhile(lambda pair: not self.tokens_beginning_with(pair[1]), tails))

    def tokens_beginning_with(self, tail: bytes) -> Sequence[int]:
        """Only those that are longer."""
        return self._tokens_by_prefix.get(tail, []) if tail else range(len(self.tokenizer.pieces))

    def _first(self, prompt: str, count: int) -> list[Hypothesis]:
        """Return the best first steps. The prompt may end inside a token, so its last tokens are open to change.

        After `ret`, a new token competes with `return` in place of the tokens of `ret`.
        """
        tokens, pieces = self.encode(prompt), self.tokenizer.pieces
        hypotheses, prefix_score = [], 0.0
        for position, tail in self.open_tails(tokens):
            scores = self.predictor.log_probs(tokens[:position])
            allowed = torch.tensor(self.tokens_beginning_with(tail)).long() if tail else torch.arange(len(pieces))
            best = allowed[scores[allowed].topk(min(count, len(allowed))).indices]
            for token, score in zip(best.tolist(), scores[best].tolist(), strict=True):
                added = pieces[token][len(tail) :]
                hypotheses.append(Hypothesis((*tokens[:position], token), added, prefix_score + score))
            if tail:
                prefix_score += float(scores[tokens[position]])
        return heapq.nlargest(count, hypotheses, key=lambda hypothesis: hypothesis.score)

    def _next(self, hypothesis: Hypothesis, count: int) -> list[Hypothesis]:
        if hypothesis.has_ended:
            return [hypothesis]
        scores, tokens = self.predictor.log_probs(hypothesis.tokens).topk(min(count, len(self.tokenizer.pieces)))
        return [self._extend(hypothesis, *pair) for pair in zip(tokens.tolist(), scores.tolist(), strict=True)]

    def _extend(self, hypothesis: Hypothesis, token: int, score: float) -> Hypothesis:
        added = hypothesis.added + self.tokenizer.pieces[token]
        return Hypothesis((*hypothesis.tokens, token), added, hypothesis.score + score, hypothesis.steps + 1)

    def encode(self, prompt: str) -> Tokens:
        """No token crosses the end of a line's text, so while someone types, the lines before are encoded once."""
        prompt = prompt[-_PROMPT_CHARACTERS:]
        lines = _WHOLE_LINES.match(prompt)
        cut = lines.end() if lines else 0
        return (BOUNDARY, *self._encode_lines(prompt[:cut]), *self.tokenizer.encode(prompt[cut:]))
