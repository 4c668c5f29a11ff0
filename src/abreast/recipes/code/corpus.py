"""Sources as a stream of tokens on disk: prepared once, cached, and mapped by every worker."""

import fcntl
import hashlib
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

import abreast
from abreast.recipes.cache import cache_folder
from abreast.recipes.code import tokens
from abreast.recipes.code.sources import Source
from abreast.recipes.code.tokens import BOUNDARY, Tokenizer

PADDING = -1
_VERSION = "1"
"""Part of every key in the cache. Change it with the way that anything there is made."""
_LEARNING_CHARACTERS = 16 << 20
_PASSAGE_CHARACTERS = 1 << 15
_PASSAGES_AT_ONCE = 64
_CHECKSUM_BYTES = 4


def learn_tokens(sources: Sequence[Source], vocabulary: int) -> str:
    """From the first sources only, which their order by hash makes a fair sample."""

    def definition() -> Iterator[bytes]:
        passages, total = [], 0
        for passage in _passages(sources):
            passages.append(passage.removeprefix(chr(BOUNDARY)))
            if (total := total + len(passage)) > _LEARNING_CHARACTERS:
                break
        yield tokens.learn(passages, vocabulary).encode()

    return _cached("tokenizer", str(vocabulary), sources, definition()).read_bytes()[:-_CHECKSUM_BYTES].decode()


def encode(sources: Sequence[Source], tokenizer: Tokenizer) -> Path:
    """A file for `Windows`, in which a boundary begins each source."""

    def stream() -> Iterator[bytes]:
        passages = _passages(sources)
        while some := list(islice(passages, _PASSAGES_AT_ONCE)):
            starts = [[BOUNDARY] * passage.startswith(chr(BOUNDARY)) for passage in some]
            encoded = tokenizer.encode_each([passage.removeprefix(chr(BOUNDARY)) for passage in some])
            for start, numbers in zip(starts, encoded, strict=True):
                yield np.array(start + numbers, "<u2").tobytes()

    return _cached("tokens", tokenizer.definition or "", sources, stream())


def _passages(sources: Sequence[Source]) -> Iterator[str]:
    """The tokenizer needs about a hundred bytes of memory for each that it is given, so long files are cut."""
    for source in sources:
        text, start = chr(BOUNDARY) + source.read(), 0
        while start < len(text):
            stop = start + _PASSAGE_CHARACTERS
            if stop < len(text) and (newline := text.rfind("\n", start + 2, stop)) > 0:
                stop = newline
            yield text[start:stop]
            start = stop


def _cached(kind: str, settings: str, sources: Sequence[Source], content: Iterable[bytes]) -> Path:
    """The file ends in its checksum. `content` is consumed only if there is no whole one yet."""
    key = hashlib.sha256(" ".join([_VERSION, settings, *(source.digest for source in sources)]).encode())
    path = cache_folder("code") / f"{key.hexdigest()[:32]}.{kind}"
    if _is_whole(path):
        return path
    draft = path.with_suffix(".draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not _is_whole(path):  # Another worker may have made it meanwhile.
                try:
                    _write(draft, content)
                    draft.replace(path)
                finally:
                    draft.unlink(missing_ok=True)
    except OSError as error:
        raise abreast.UsageError(
            f"The prepared corpus cannot be written to {path.parent}: {error.strerror}. "
            "Mend that, or set XDG_CACHE_HOME to another folder."
        ) from None
    return path


def _write(path: Path, content: Iterable[bytes]) -> None:
    checksum = 0
    with open(path, "wb") as file:
        for part in content:
            checksum = zlib.crc32(part, checksum)
            file.write(part)
        file.write(checksum.to_bytes(_CHECKSUM_BYTES))


def _is_whole(path: Path) -> bool:
    try:
        with open(path, "rb") as file:
            checksum, left = 0, path.stat().st_size - _CHECKSUM_BYTES
            while left > 0 and (part := file.read(min(left, 1 << 20))):
                checksum, left = zlib.crc32(part, checksum), left - len(part)
            return file.read() == checksum.to_bytes(_CHECKSUM_BYTES)
    except OSError:
        return False


class Windows:
    """Samples of inputs and targets, in which every token of the stream is a target once in an epoch."""

    def __init__(self, path: Path, length: int) -> None:
        count = (path.stat().st_size - _CHECKSUM_BYTES) // 2
        self.stream: NDArray[np.uint16] = np.memmap(path, "<u2", "r", shape=count)
        self._length = min(length, count)
        self._offset = 0

    def set_epoch(self, epoch: int) -> None:
        """Each epoch cuts the stream, which is a ring, in other places."""
        self._offset = int(epoch * 0.618 * self._length) % self._length

    def __len__(self) -> int:
        return -(-len(self.stream) // self._length)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        positions = index * self._length + np.arange(self._length + 1)
        window = torch.from_numpy(self.stream[(positions + self._offset) % len(self.stream)].astype(np.int64))
        return window[:-1], window[1:].masked_fill(torch.from_numpy(positions[1:] > len(self.stream)), PADDING)
