"""Counts the keystrokes that a run of the code recipe saves beside a word n-gram's, and times its suggestions.

python benchmarks/autocomplete.py RUN [--fit]

With --fit, it finds the mixture's weights instead, on passages of the training files.
"""

import argparse
import re
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import torch

import abreast
from abreast.recipes.code import keystrokes, mixture, sources
from abreast.recipes.code.next_byte import ByteModel
from abreast.recipes.code.suggester import Suggester
from abreast.recipes.code.trained import TrainedModel

PIECES = re.compile(r"\w+|\W+")
ORDER = 4


class Counts:
    """What has followed each context of up to three pieces, by its first character."""

    def __init__(self):
        self.following = defaultdict(Counter)
        self.totals = Counter()
        self.answers = {}

    def add(self, pieces, start=0):
        self.answers = {}
        for end in range(start, len(pieces)):
            for length in range(min(ORDER, end + 1)):
                context = tuple(pieces[end - length : end])
                self.following[context, pieces[end][0]][pieces[end]] += 1
                self.following[context, ""][pieces[end]] += 1
                self.totals[context] += 1

    def likeliest(self, context, prefix):
        if (context, prefix) not in self.answers:
            found = self.following.get((context, prefix[:1]), {})
            fitting = Counter({piece: count for piece, count in found.items() if piece.startswith(prefix)})
            self.answers[context, prefix] = [
                (one, count / self.totals[context]) for one, count in fitting.most_common(5)
            ]
        return self.answers[context, prefix]


class NGram:
    """An interpolated 4-gram of words and of the runs of other characters between them."""

    def __init__(self, corpus, file_weight):
        self.tables = [(corpus, 1), (Counts(), file_weight)]
        self.pieces, self.read = [], 0

    def suggest(self, prompt):
        *finished, partial = PIECES.findall(prompt[self.read :]) or [""]
        if finished:
            self.pieces += finished
            self.read = len(prompt) - len(partial)
            self.tables[1][0].add(self.pieces, len(self.pieces) - len(finished))
        best = self.choose(self.pieces, partial)
        return best[len(partial) :] or self.choose([*self.pieces[-ORDER:], partial], "")

    def choose(self, before, prefix):
        scores = Counter()
        for table, weight in self.tables:
            for length in range(min(ORDER, len(before) + 1)):
                for piece, share in table.likeliest(tuple(before[len(before) - length :]), prefix):
                    scores[piece] += weight * 4**length * share
        return max(scores, key=scores.get, default=prefix)


def training_files(trained):
    held_out = set(trained.held_out()[0])
    return [source for source in sources.scan(trained.config.data).found if source not in held_out]


def count_keys(make_suggest, texts):
    return sum(len(list(keystrokes.strokes_with(make_suggest(), before, text))) for before, text in texts)


def measure(folder):
    def count_on_all_cores():
        with abreast.start(device="cpu") as run:
            return trained.count_keys(run, passages)

    trained = TrainedModel(folder)
    passages = keystrokes.passages(trained.held_out()[0], 50_000)
    texts = [passage.read() for passage in passages]
    counts = abreast.spawn(count_on_all_cores, 2)
    corpus = Counts()
    for source in training_files(trained):
        corpus.add(PIECES.findall(source.read()))
    keys = {
        "a word 4-gram": count_keys(lambda: NGram(corpus, 0).suggest, texts),
        "the same, with a cache of the open file": count_keys(lambda: NGram(corpus, 2).suggest, texts),
        "the model alone": counts.model_alone,
        "the mixture, to the next word boundary at most": counts.mixture_one_word,
        "the mixture, for several words": counts.mixture,
    }
    print(f"Keystrokes saved in {counts.characters:,} held-out characters")
    for name, count in keys.items():
        print(f"  {name:50}{1 - count / counts.characters:6.1%}")
    corpus.__init__()  # The garbage collector would spend the suggestions' time on it.
    time_suggestions(trained, texts[::5])


def time_suggestions(trained, texts):
    def timed(prompt):
        began = time.perf_counter()
        suggestion = suggester.suggest(prompt)
        milliseconds.append((time.perf_counter() - began) * 1e3)
        return suggestion

    milliseconds = []
    for before, text in texts:
        suggester = Suggester(trained.completer())
        list(keystrokes.strokes_with(timed, before, text))
    median, slow, slowest = np.percentile(milliseconds, [50, 99, 100])
    print(f"{len(milliseconds):,} suggestions on one core: the median is {median:.1f} ms, the 99th percentile")
    print(
        f"{slow:.1f} ms and the longest {slowest:.1f} ms; {np.mean(np.array(milliseconds) < 50):.2%} take under 50 ms"
    )


def fit(folder):
    """Logistic regression on the next byte."""
    trained, rows, targets = TrainedModel(folder), [], []
    for passage in keystrokes.passages(training_files(trained), 30_000):
        before, text = (part.encode() for part in passage.read())
        evidence = mixture.Mixture(ByteModel(trained.completer())).evidence
        rows += [torch.tensor(evidence(before + text[:end])).float() for end in range(len(text))]
        targets += text
    rows, weights = torch.stack(rows), torch.zeros(len(mixture.WEIGHTS), requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=60, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(weights @ rows, torch.tensor(targets))
        loss.backward()
        return loss

    optimizer.step(closure)
    print([round(weight, 2) for weight in weights.tolist()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("--fit", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    (fit if arguments.fit else measure)(arguments.run)
