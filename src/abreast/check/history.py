"""Works out from the order of a rank's records which batches it trained on. It keeps a bounded part of them."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from abreast.check import records
from abreast.check.records import EpochEnd, EpochStart, Ids, LoadedBatch, ModelInput, RandomDraw, Site, joined

DataRecord = (
    EpochStart | LoadedBatch | EpochEnd | ModelInput | records.BackwardMark | RandomDraw | records.ResultsShared
)

_MAX_EPOCHS, _MAX_STEPS, _MAX_ROWS = 2000, 400, 300_000
_FIRST_BATCHES = 32


@dataclass
class Epoch:
    """One pass over a loader, for training or not."""

    start: EpochStart
    end: EpochEnd | None = None
    batches: list[LoadedBatch] = field(default_factory=list)  # Only the first batches are kept.
    trained: list[LoadedBatch] = field(default_factory=list)  # The kept batches that a backward pass followed.
    taken: int = 0
    taken_for_training: int = 0
    rows: int = 0
    loaded: int = 0  # The rows in the batches that were trained on.
    fed: int = 0  # How many of those rows reached a model.
    scored_at: Site = None  # Where its batches last went to a model without training it.
    shared: records.ResultsShared | None = None  # What followed it before any further training.

    @property
    def trains(self) -> bool:
        """Whether backward passes followed a tenth of its batches. A rank may train on only every n-th batch."""
        return self.taken_for_training * 10 > self.taken

    @property
    def used(self) -> list[LoadedBatch]:
        """The batches that were trained on if many were skipped, and otherwise all. Looking ahead skips one."""
        return self.trained if self.trains and self.taken_for_training < self.taken * 0.7 - 1 else self.batches

    @property
    def is_whole(self) -> bool:
        """Whether `indices` has every index that the sampler would give."""
        has_ended = self.taken == self.start.batches or (self.end is not None and self.end.remaining is not None)
        return has_ended and len(self.batches) == self.taken

    def indices(self) -> Ids:
        parts = [batch.indices for batch in self.used if batch.indices is not None]
        if self.end is not None and self.end.remaining is not None and self.used is self.batches:
            parts.append(self.end.remaining)
        return joined(parts)

    def contents(self) -> Ids:
        tables = [batch.fields for batch in self.used if batch.fields is not None]
        # Each column has its own odd factor, so that equal tensors in one row do not cancel.
        return joined([np.bitwise_xor.reduce(table * (2 * np.arange(table.shape[1]) + 1), 1) for table in tables])


class DataHistory:
    """What a rank has read and fed to its models."""

    def __init__(self) -> None:
        self.epochs: dict[int, Epoch] = {}
        self.passes = 0  # The number of backward passes.
        self.last_backward: Site = None
        self.steps: list[list[ModelInput]] = []  # The inputs that led to each backward pass.
        # These two hold the rows of inputs, by the line and the module that they went to.
        self.trained: dict[tuple[Site, str], list[Ids]] = defaultdict(list)
        self.evaluated: dict[tuple[Site, str], list[Ids]] = defaultdict(list)
        self.draws: list[RandomDraw] = []  # The draws outside of loading that led to a backward pass.
        self.slices: dict[Site, list[Ids]] = defaultdict(list)  # Views of larger tensors that were scored in eval mode.
        self.shared_slices: set[Site] = set()
        self._unshared: list[Epoch] = []  # This and the next have what has been scored since the last backward pass.
        self._unshared_slices: set[Site] = set()
        self._shared_at_fetch: list[records.ResultsShared | None] = []  # For each of `_unshared`, at the last batch.
        self._draws: list[RandomDraw] = []
        self._fetched: dict[int, list[LoadedBatch]] = defaultdict(list)
        self._inputs: list[ModelInput] = []
        self._fed: Counter[str] = Counter()
        self._backwards = 0
        self._has_computed = False

    def add(self, record: DataRecord) -> None:
        if isinstance(record, RandomDraw):
            self._draws.append(record)
        elif isinstance(record, ModelInput):
            self._has_computed = True
            self._inputs.append(record)
            self._note_scoring(record)
        elif isinstance(record, records.ResultsShared):
            self.shared_slices |= self._unshared_slices
            for epoch in self._unshared:
                epoch.shared = max(record, epoch.shared or record)
        elif isinstance(record, records.BackwardMark):
            self._has_computed, self.last_backward = True, record.site
            if self._fetched and not self.epochs[next(reversed(self._fetched))].scored_at:
                # What has been shared since this training batch came, such as its token count, is no evaluation's.
                for epoch, shared in zip(self._unshared, self._shared_at_fetch, strict=False):
                    epoch.shared = shared
            self._unshared, self._unshared_slices, self._shared_at_fetch = [], set(), []
            self._backwards += 1
            self.passes += 1
            self._sort_inputs(trains=True)
            self.draws, self._draws = self.draws + self._draws, []
        else:
            self._draws = []
            if self._has_computed or not isinstance(record, LoadedBatch):
                self.assign_batches()
            self._add_from_loader(record)

    def _note_scoring(self, given: ModelInput) -> None:
        if given.grad_enabled and given.training:
            return
        if self._fetched:
            self.epochs[next(reversed(self._fetched))].scored_at = given.site
        elif given.is_slice and not given.training and given.rows is not None:
            self.slices[given.site].append(given.rows)
            self._unshared_slices.add(given.site)

    def _add_from_loader(self, record: EpochStart | LoadedBatch | EpochEnd) -> None:
        if isinstance(record, EpochStart):
            if len(self.epochs) < _MAX_EPOCHS or record.source:
                self.epochs[record.number] = Epoch(record)
                self._unshared.append(self.epochs[record.number])
        elif (epoch := self.epochs.get(record.number)) is None:
            return
        elif isinstance(record, EpochEnd):
            epoch.end = record
        else:
            self._shared_at_fetch = [other.shared for other in self._unshared]
            epoch.taken += 1
            epoch.rows += max(1, record.size)
            if epoch.taken <= _FIRST_BATCHES or (epoch.start.source and epoch.rows <= _MAX_ROWS):
                epoch.batches.append(record)
            self._fetched[record.number][_MAX_STEPS:] = [record]  # Past the limit, it replaces the last one.

    def _sort_inputs(self, *, trains: bool) -> None:
        """File the inputs as trained on or evaluated. Neither grad mode nor eval mode alone tells which they were."""
        learning = [given for given in self._inputs if given.grad_enabled and trains]
        learning = [given for given in learning if given.training] or learning[-1:]
        for given in self._inputs:
            is_trained = any(given is other for other in learning)
            if is_trained:
                self._fed[given.module] = max(self._fed[given.module], given.size)
            if given.rows is not None:
                rows = self.trained if is_trained else self.evaluated
                rows[given.site, given.module].append(given.rows)
        if learning and len(self.steps) < _MAX_STEPS:
            self.steps.append(learning)
        self._inputs = []

    def assign_batches(self) -> None:
        """Count the batches that were fetched last as trained on, one for each backward pass since."""
        self._sort_inputs(trains=False)
        for number, fetched in self._fetched.items():
            epoch = self.epochs[number]
            for batch in fetched[max(0, len(fetched) - self._backwards) :]:
                epoch.taken_for_training += 1
                epoch.loaded += batch.size
                if any(batch is kept for kept in epoch.batches[-len(fetched) :]):
                    epoch.trained.append(batch)
            epoch.fed += max(self._fed.values(), default=0) * min(len(fetched), self._backwards)
        self._fetched.clear()
        self._fed.clear()
        self._backwards, self._has_computed = 0, False

    def by_line(self, *, training: bool) -> dict[Site, list[Epoch]]:
        """Group the epochs by their line. A single batch, as from a look at the data, does not count as training."""
        groups: dict[Site, list[Epoch]] = defaultdict(list)
        for epoch in self.epochs.values():
            if epoch.taken and epoch.trains == training:
                groups[epoch.start.site].append(epoch)
        return {site: own for site, own in groups.items() if not training or sum(epoch.taken for epoch in own) > 1}
