"""Trains a language model of Python source."""

import math
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import Subset

import abreast
from abreast.recipes.code import corpus, memory, models, sources
from abreast.recipes.code.completer import Completer
from abreast.recipes.code.config import Config
from abreast.recipes.code.corpus import PADDING, TokenWindows
from abreast.recipes.code.suggester import Suggester
from abreast.recipes.code.tokens import BYTES, Tokenizer
from abreast.recipes.printing import say

_PROMPT = "def train("
_SAMPLE_TOKENS = 25
_FINAL_LR_FRACTION = 0.02


def train(config: Config) -> None:
    with config.start(minimize="bits_per_byte") as run:
        memory.require_for_model(run, config, BYTES)  # Before the corpus, which can take minutes to prepare.
        tokenizer, train_set, held_out = _prepare_data(run, config)
        memory.require_for_batches(run, config, len(tokenizer.pieces), train_set, held_out)
        steps = config.total_steps(math.ceil(len(train_set) / config.batch_size))
        model = models.build(config, len(tokenizer.pieces)).to(run.device)
        optimizer, schedule = optimizer_and_schedule(config, model, steps)
        run.attach(model=model, optimizer=optimizer, schedule=schedule)

        for batch in run.batches(train_set, size=config.batch_size, micro=config.micro, steps=steps):
            is_logged = batch.step % config.log_interval == 0
            for inputs, targets in batch:
                logits, _ = model(inputs)
                logits, targets = logits.flatten(0, 1), targets.flatten()
                count = (targets != PADDING).sum()
                batch.backward(F.cross_entropy(logits, targets, ignore_index=PADDING), weight=count)
                if is_logged:
                    batch.add(weight=count, accuracy=(logits.argmax(1) == targets).sum() / count)
            norm = nn.utils.clip_grad_norm_(model.parameters(), config.clip)
            if is_logged:
                run.log(**batch.means, lr=schedule.get_last_lr()[0], gradient_norm=norm)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if run.step % config.test_interval == 0 or run.step == steps:
                run.log(**_test(run, config, model, tokenizer, held_out))

        say(run, f"Held-out files: {run.metrics['bits_per_byte']:.3f} bits per byte")
        say(run, f"Try it: abreast complete {shlex.quote(str(config.out))} {shlex.quote(_PROMPT)}")


def _test(
    run: abreast.Run, config: Config, model: nn.Module, tokenizer: Tokenizer, held_out: TokenWindows
) -> dict[str, Any]:
    sizes = torch.tensor([len(piece) for piece in tokenizer.pieces], device=run.device)

    def score(micro_batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        inputs, targets = micro_batch
        logits, _ = model(inputs)
        logits, targets = logits.flatten(0, 1), targets.flatten()
        losses = F.cross_entropy(logits, targets, ignore_index=PADDING, reduction="none")
        real = targets != PADDING
        return {"loss": losses[real], "right": (logits.max(1).indices == targets)[real], "bytes": sizes[targets[real]]}

    def sample(prompts: list[str]) -> list[str]:
        return [_PROMPT + Suggester(Completer(model, tokenizer, config.length)).complete(prompts[0], _SAMPLE_TOKENS)]

    spaced = range(0, len(held_out), math.ceil(len(held_out.stream) / config.test_tokens))
    means = run.evaluate(Subset(held_out, spaced), score, micro=config.micro)  # type: ignore[arg-type]
    return {
        "bits_per_byte": means["loss"] / math.log(2) / means["bytes"],
        "test_loss": means["loss"],
        "test_accuracy": means["right"],
        "sample": run.predict([_PROMPT], sample, micro=1, collate=list)[0],
    }


@dataclass
class CorpusNotes:
    """What every checkpoint has to say about the corpus. The class's name is recorded in checkpoints too."""

    tokens: str  # The kind of tokens that was asked for, such as "bpe 2048".
    held_out: list[str]  # The digests of the held-out files, since the folders may change later.
    tokenizer: str | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"tokens": self.tokens, "held_out": self.held_out, "tokenizer": self.tokenizer}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A resumed run keeps the tokens that its weights know, even if it is forced on to other files."""
        if state["tokens"] == self.tokens:
            self.tokenizer = state["tokenizer"]


def _prepare_data(run: abreast.Run, config: Config) -> tuple[Tokenizer, TokenWindows, TokenWindows]:
    found = run.once(lambda: sources.scan(config.data))
    train_files, held_out_files = run.once(found.split)
    say(run, f"{found.describe()}: {len(held_out_files):,} held out, and the rest to train on{found.name_skipped()}")

    tokens = f"bpe {config.vocabulary}" if config.tokens == "bpe" else "bytes"
    notes = CorpusNotes(tokens, [source.digest for source in held_out_files])
    run.attach(corpus=notes)
    if config.tokens == "bpe" and notes.tokenizer is None:
        notes.tokenizer = run.once(lambda: corpus.train_tokenizer(train_files, config.vocabulary))
    tokenizer = Tokenizer(notes.tokenizer)

    def encode() -> list[Path]:
        return [corpus.encode(part, tokenizer) for part in (train_files, held_out_files)]

    run.once(encode)  # The next call then finds the files cached, except on another host.
    train_set, held_out = (TokenWindows(path, config.length) for path in encode())
    nbytes = sum(source.nbytes for source in train_files)
    say(run, f"{nbytes:,} bytes to train on, as {len(train_set.stream):,} tokens of {len(tokenizer.pieces):,} kinds")
    return tokenizer, train_set, held_out


def optimizer_and_schedule(config: Config, model: nn.Module, steps: int) -> tuple[Optimizer, LambdaLR]:
    def noam(t: int) -> float:
        return float(settings["factor"] * config.width**-0.5 * min(t**-0.5, t * settings["warmup"] ** -1.5))

    def cosine(t: int) -> float:
        total = max(settings["total_steps"], steps)  # A forced resume may train past the checkpoint's total.
        warmup = min(settings["warmup"], total / 4)
        decay = (1 + math.cos(math.pi * (t - warmup) / (total - warmup))) / 2
        fraction = t / warmup if t < warmup else _FINAL_LR_FRACTION + (1 - _FINAL_LR_FRACTION) * decay
        return settings["peak_lr"] * fraction

    # The base rate is 1, so the schedule's factor is the learning rate.
    optimizer: Optimizer
    if config.schedule == "noam":
        optimizer = Adam(model.parameters(), 1.0, betas=(0.9, 0.98), eps=1e-9, fused=True)
        rate, settings = noam, {"factor": config.factor, "warmup": config.warmup}
    else:
        matrices = {"params": [p for p in model.parameters() if p.dim() == 2], "weight_decay": config.weight_decay}
        others = {"params": [p for p in model.parameters() if p.dim() != 2], "weight_decay": 0.0}
        optimizer = AdamW([matrices, others], 1.0, betas=(0.9, 0.98), fused=True)
        rate, settings = cosine, {"peak_lr": config.lr, "warmup": config.warmup, "total_steps": steps}
    schedule = LambdaLR(optimizer, lambda done: rate(done + 1))
    # From here on the settings are the schedule's attributes, which a checkpoint saves and a resume compares.
    vars(schedule).update(settings)
    settings = vars(schedule)
    return optimizer, schedule
