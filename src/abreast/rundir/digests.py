"""digests.bin: a record of fixed size for each step, at a place that follows from the step's number."""

import math
import os
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from abreast.rundir import formats

_FIELDS = struct.Struct("<dIIdIII")
RECORD_BYTES = _FIELDS.size + 4
_RECORD = np.dtype([("loss", "<f8"), ("weights", "<u4"), ("rest", f"V{RECORD_BYTES - 16}"), ("check", "<u4")])
_BLOCK = 1 << 16


class StepDigest(NamedTuple):
    """The first two fields are what a step gave. The others are what went into it, and only explain a difference."""

    loss: float
    weights: int
    samples: int
    lr: float
    """That of the first parameter group that was updated, or NaN."""
    rates: int
    """A checksum of all groups' learning rates."""
    hyperparameters: int
    """A checksum of the groups' weight decay, momentum, eps and betas."""
    data: int

    def matches(self, other: "StepDigest") -> bool:
        return self.weights == other.weights and is_same_number(self.loss, other.loss)

    def describe_difference(self, other: "StepDigest") -> str:
        if is_same_number(self.loss, other.loss):
            return "the loss is the same, but the weights after the update are not"
        return f"the loss is {self.loss!r} against {other.loss!r}"

    def explain(self, other: "StepDigest") -> list[str]:
        """Says which of the step's inputs differ. This digest's values come first."""
        causes = []
        if self.samples != other.samples:
            causes.append(f"data: the batch has {self.samples:,} samples against {other.samples:,}")
        elif self.data != other.data:
            causes.append("data: the batch has other samples, or they are cut into other micro-batches")
        if not is_same_number(self.lr, other.lr):
            causes.append(f"learning rate: lr is {self.lr!r} against {other.lr!r}")
        elif self.rates != other.rates:
            causes.append("learning rate: lr differs in a later parameter group or optimizer")
        if self.hyperparameters != other.hyperparameters:
            causes.append("settings: the optimizer has another weight decay, momentum, eps or betas")
        return causes


def is_same_number(first: float, second: float) -> bool:
    return first == second or (math.isnan(first) and math.isnan(second))


def _pack(step: int, digest: StepDigest) -> bytes:
    fields = _FIELDS.pack(*digest)
    return fields + zlib.crc32(fields, step).to_bytes(4, "little")


def _unpack(step: int, record: bytes) -> StepDigest | None:
    is_intact = len(record) == RECORD_BYTES and zlib.crc32(record[:-4], step) == int.from_bytes(record[-4:], "little")
    return StepDigest(*_FIELDS.unpack(record[:-4])) if is_intact else None


class DigestWriter:
    """A resume leaves the later steps' records in place, so that each can be compared when its step is done again."""

    def __init__(self, folder: Path) -> None:
        self._descriptor = os.open(folder / formats.DIGESTS, os.O_RDWR | os.O_CREAT, 0o666)
        self._last_earlier = os.fstat(self._descriptor).st_size // RECORD_BYTES

    def write(self, step: int, digest: StepDigest) -> StepDigest | None:
        """Returns an earlier attempt's digest of that step if it does not match. Its later ones are then dropped."""
        offset, record = (step - 1) * RECORD_BYTES, _pack(step, digest)
        earlier = (
            _unpack(step, os.pread(self._descriptor, RECORD_BYTES, offset)) if step <= self._last_earlier else None
        )
        if differs := earlier is not None and not earlier.matches(digest):
            self.drop_after(step - 1)
        while record:  # A disk that is nearly full takes a part, and refuses the rest.
            written = os.pwrite(self._descriptor, record, offset)
            record, offset = record[written:], offset + written
        return earlier if differs else None

    def drop_after(self, step: int) -> None:
        if step < self._last_earlier:
            os.ftruncate(self._descriptor, step * RECORD_BYTES)
            self._last_earlier = step

    def sync(self) -> None:
        os.fsync(self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)


class Digests:
    """A run's digests, by step. A step has none if its record was never written, or is damaged."""

    def __init__(self, folder: Path) -> None:
        self.problems: list[str] = []
        self._records: NDArray[np.void] = np.zeros(0, _RECORD)
        path = folder / formats.DIGESTS
        try:
            if count := path.stat().st_size // RECORD_BYTES:
                self._records = np.fromfile(path, _RECORD, count)
        except FileNotFoundError:
            pass
        except OSError as error:
            self.problems.append(f"{path} cannot be read: {error.strerror}.")
        self.is_known = np.zeros(len(self._records), np.bool_)
        """Like `losses`, it has step 1 at index 0."""
        for first in range(0, len(self._records), _BLOCK):
            self.is_known[first : first + _BLOCK] = _are_intact(self._records[first : first + _BLOCK], first + 1)
        if damaged := np.count_nonzero(self._records["check"][~self.is_known]):
            self.problems.append(f"{path} is damaged: {damaged:,} of its {len(self._records):,} records are skipped.")
        self.losses: NDArray[np.float64] = self._records["loss"]

    def get(self, step: int) -> StepDigest | None:
        return _unpack(step, self._records[step - 1].tobytes()) if 0 < step <= len(self._records) else None

    def compare(self, other: "Digests") -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Returns the steps whose digests match, and those whose digests do not."""
        count = min(len(self._records), len(other._records))
        own, theirs = self._records[:count], other._records[:count]
        same_loss = (own["loss"] == theirs["loss"]) | (np.isnan(own["loss"]) & np.isnan(theirs["loss"]))
        matches, known = (
            same_loss & (own["weights"] == theirs["weights"]),
            self.is_known[:count] & other.is_known[:count],
        )
        return np.flatnonzero(known & matches) + 1, np.flatnonzero(known & ~matches) + 1


def _are_intact(records: NDArray[np.void], first_step: int) -> NDArray[np.bool_]:
    content = records.tobytes()
    starts = enumerate(range(0, len(content), RECORD_BYTES), first_step)
    checks = [zlib.crc32(content[start : start + _FIELDS.size], step) for step, start in starts]
    return np.asarray(records["check"] == np.array(checks, np.uint32))
