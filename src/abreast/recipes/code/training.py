"""A byte-level language model of Python source."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from abreast.recipes.code import corpus
from abreast.recipes.options import Options

_PROMPT = b"def train("
_TEST_WINDOWS = 1024


@dataclass(kw_only=True)
class Config(Options):
    data: Path | None = None
    """A folder of Python source. Without it, this interpreter's standard library."""
    out: Path = Path("runs/code")
    epochs: int | None = None
    steps: int | None = None
    """Stop after this many updates. With neither this nor --epochs, 400."""
    batch_size: int = 32
    micro: int = 16
    lr: float = 0.01
    length: int = 128
    """Bytes in a sample."""
    width: int = 256
    """The size of the LSTM's state."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("length", "width")


class ByteModel(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, 64)
        self.lstm = nn.LSTM(64, width, batch_first=True)
        self.head = nn.Linear(width, 256)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.lstm(self.embedding(text.long()))[0])
        return logits

    def losses(self, windows: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten().long(), reduction="none")

    @torch.no_grad()
    def sample(self, prompt: bytes, length: int) -> str:
        text = torch.tensor([list(prompt)], device=self.head.weight.device)
        for _ in range(length):
            text = torch.cat([text, (self(text)[:, -1] / 0.5).softmax(-1).multinomial(1)], dim=1)
        decoded = bytes(text[0].tolist()).decode(errors="replace")
        return "".join(letter if letter.isprintable() or letter == "\n" else "?" for letter in decoded)


def train(config: Config) -> None:
    with config.start() as run:
        source = run.once(lambda: corpus.read(config.data))
        train_set = corpus.windows(source.train, config.length)
        test_set = corpus.windows(source.held_out, config.length)
        test_set = test_set[:: math.ceil(len(test_set) / _TEST_WINDOWS)]
        if run.rank == 0:
            print(f"{len(source.train):,} bytes to train on, from {source.files:,} files ({source.skipped:,} skipped)")

        in_epochs = config.epochs and config.epochs * math.ceil(len(train_set) / config.batch_size)
        steps = min(filter(None, [in_epochs, config.steps]), default=400)
        model = ByteModel(config.width).to(run.device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=config.lr, fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: min((t + 1) / 10, 1, 2 * (1 - t / steps)))
        run.attach(model=model, optimizer=optimizer, schedule=schedule)

        for batch in run.batches(train_set, size=config.batch_size, micro=config.micro, steps=steps):
            for windows in batch:
                losses = model.losses(windows)
                batch.backward(losses.mean(), weight=len(losses))
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if batch.step % config.log_interval == 0:
                run.log(**batch.means)

        result = run.evaluate(
            test_set, lambda windows: {"bits_per_byte": model.losses(windows) / math.log(2)}, micro=64
        )
        sample = model.sample(_PROMPT, 160)
        run.log(**result, sample=sample)
        if run.rank == 0:
            print(f"Held-out files: {result['bits_per_byte']:.3f} bits per byte. A sample:\n")
            print(sample, end="\n\n")
