"""Loads the best checkpoint of a run of this recipe, to complete or type text with it."""

import dataclasses
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

import abreast
from abreast.recipes.code import keystrokes, models, sources
from abreast.recipes.code.completer import Completer
from abreast.recipes.code.config import Config
from abreast.recipes.code.suggester import Suggester
from abreast.recipes.code.tokens import Tokenizer

_CONTEXT_CHARACTERS_A_TOKEN = 8


class KeyCounts(NamedTuple):
    """The characters of some passages, and the keys that it takes to type them with each kind of suggestion."""

    characters: int
    model_alone: int
    mixture_one_word: int
    mixture: int


class TrainedModel:
    def __init__(self, folder: Path) -> None:
        saved = abreast.load(folder, best=True)
        if not isinstance(saved.config, dict) or not {"model", "corpus"} <= saved.keys():
            raise abreast.UsageError(
                f"{str(folder)!r} is not a run of the code recipe. Make one with `abreast train code`."
            )
        names = {field.name for field in dataclasses.fields(Config)}
        self.config = Config(**{name: value for name, value in saved.config.items() if name in names})
        self.tokenizer = Tokenizer(saved["corpus"]["tokenizer"])
        self.model = models.build(self.config, len(self.tokenizer.pieces)).eval()
        try:
            self.model.load_state_dict(saved["model"])
        except RuntimeError:
            raise abreast.UsageError(
                f"The weights in {str(saved.path)!r} do not fit the run's latest config. "
                "Name a checkpoint that was taken after the model was changed."
            ) from None
        self.checkpoint = saved.path
        self._saved = saved

    def completer(self, device: torch.device | str = "cpu") -> Completer:
        return Completer(self.model.to(device), self.tokenizer, self.config.length)

    def held_out(self) -> tuple[list[sources.SourceFile], int]:
        """Return the held-out files that are still as they were, and the number of the others."""
        digests = set(self._saved["corpus"]["held_out"])
        try:
            found = [source for source in sources.scan(self.config.data).found if source.digest in digests]
        except abreast.UsageError as error:
            raise abreast.UsageError(f"The run's corpus cannot be read here. {error}") from None
        if not found:
            raise abreast.UsageError(
                "The run's held-out files have all changed or gone. Name the files to type after the run's folder."
            )
        return found, len(digests) - len(found)

    def count_keys(self, run: abreast.Run, passages: list[keystrokes.Passage]) -> KeyCounts:

        def count(micro_batch: list[keystrokes.Passage]) -> torch.Tensor:
            before, text = micro_batch[0].read()
            context = before[-_CONTEXT_CHARACTERS_A_TOKEN * self.config.length :]
            # Each passage gets a new completer, since cached states change the last bits, and so a close choice.
            suggest = Suggester(self.completer(run.device)).suggest
            ways = [keystrokes.strokes(self.completer(run.device), context, text)]
            ways += [keystrokes.strokes_with(one, before, text) for one in (partial(suggest, one_word=True), suggest)]
            return torch.tensor([[len(text), *(len(list(strokes)) for strokes in ways)]])

        return KeyCounts(*run.predict(passages, count, micro=1, collate=list).sum(0).tolist())
