"""The records that the probes write and the rules read. Each process appends them to its own files, as pickles."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Site = tuple[str, int] | None  # A file and a line of the user's code.
Sketches = dict[str, tuple[float, ...]]  # A few random projections of each tensor, by its parameter's name.
Ids = NDArray[np.int64]  # Indices or digests of rows.

EARLY_STEPS = 60  # Only these steps record each rank's own gradients, so the rules on gradients read no others.
LEAVING = "the end of its work"  # This stands among a rank's collectives where it destroys its process group.

Payload = Literal["gradients", "weights", ""]
DdpModes = dict[Site, Literal["synced", "no_sync"]]  # Each DistributedDataParallel is known by the line that made it.


def joined(parts: list[Ids]) -> Ids:
    return np.concatenate([np.empty(0, np.int64), *parts])


class ProcessRank(NamedTuple):
    rank: int
    world_size: int | None  # None until the process has a default process group.


class LoaderOwner(NamedTuple):
    pid: int  # A loader process writes this, to name the process that it loads for.


class Unobserved(NamedTuple):
    kinds: tuple[str, ...]  # These kinds of mistake may have been missed.
    reason: str


class CpuSubstitute(NamedTuple):
    what: str  # What --cpu has replaced.


class TemporaryFile(NamedTuple):
    path: str  # The job removes this file when it ends, unless it is killed.


class FileWrite(NamedTuple):
    path: str
    site: Site
    time: float
    collectives: int  # How many collectives this rank had made by then.
    is_safe: bool  # The write appends, renames a whole file into place, or holds a lock.


class RunStarted(NamedTuple):
    """The script has called `abreast.start`."""

    exact: bool
    new_folder: str | None


class SamplerInfo(NamedTuple):
    name: str
    created_at: Site
    shuffles: bool
    replaces: bool
    settings: dict[str, int]  # Whichever of rank, num_replicas, seed and epoch it has.


class SamplerCreated(NamedTuple):
    site: Site


class SetEpochCall(NamedTuple):
    site: Site
    sampler: Site
    epoch: str
    passes: int  # How many passes over any loader had begun.


class SamplerShuffle(NamedTuple):
    """A DistributedSampler gives its order to something other than a DataLoader."""

    site: Site
    seed: int
    backward_passes: int


class EpochStart(NamedTuple):
    """A pass over a DataLoader begins."""

    number: int
    site: Site
    loader: Site
    batches: int | None
    sampler: SamplerInfo | None  # A stream has none.
    source: str  # A fingerprint of the data set inside any subsets.
    holds_samples: bool  # That fingerprint covers the samples themselves.
    length: int | None
    subset: str
    subset_site: Site
    reshuffles: bool  # The data set is a stream with a set_epoch method of the user's.
    unsent: list[str]  # The data set's attributes that have changed since its persistent loader processes copied it.
    optimizers: int  # How many optimizers have been made. A new one may begin another training.


class LoadedBatch(NamedTuple):
    number: int  # The number of its EpochStart.
    digest: int
    size: int
    drawn: Ids | None  # The indices that the sampler gave.
    indices: Ids | None  # The same indices in the data set inside any subsets.
    fields: Ids | None  # A digest for each row and tensor.
    shapes: int


class EpochEnd(NamedTuple):
    number: int
    is_cut: bool
    remaining: Ids | None  # The indices that a cut has left out, if all of them are known.


class ModelInput(NamedTuple):
    """What an outermost module was called with."""

    module: str
    site: Site
    digest: int
    size: int
    rows: Ids | None
    grad_enabled: bool
    training: bool
    is_slice: bool  # It is a view of a larger tensor.


class BackwardMark(NamedTuple):
    site: Site  # This record marks the place of a backward pass among the batches and inputs.


class ResultsShared(NamedTuple):
    """Something other than gradients or weights is reduced or gathered, or a rank other than 0 writes a file."""

    drops_padding: bool = False


class BufferState(NamedTuple):
    name: str  # What follows its "#" only tells namesakes apart.
    moment: tuple[int, bool]  # The backward passes so far, and whether the module is in training mode.
    shape: tuple[int, ...]
    sketch: tuple[float, ...]


class BufferRead(NamedTuple):
    """A module's output depends on what this buffer held before the call."""

    name: str
    site: Site


class RandomDraw(NamedTuple):
    site: Site
    generator: str
    states: tuple[int, int]  # Digests of the generator's state before and after.
    what: Literal["dropout", "choice", "noise"]
    where: Literal["fetch", "forward", "loop"]
    loader_pass: int | None


@dataclass
class Collective:
    text: str
    site: Site
    group: tuple[int, ...] = ()  # The ranks in its group, or none for the default group.
    by_ddp: bool = False
    in_join: bool = False
    elements: int = 0
    payload: Payload = ""
    is_guessed: bool = False  # The payload is known only by the tensor's size.
    phase: Literal["forward", "backward", "before update", "after update"] = "forward"
    seconds: float = 0.0
    is_pending: bool = False  # It is asynchronous, and was not waited for before the update.
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)  # What its values may be called, by variable.
    round: int = 0  # Calls with no forward or backward pass between them have the same number.


class WeightInfo(NamedTuple):
    name: str
    created_at: Site
    wrapping: Literal["wrapped", "added", "unfrozen", ""]  # It may have been added or unfrozen after DDP's wrapping.
    wrapped_at: Site
    group_size: int = 0  # The ranks in the wrapper's process group.


@dataclass
class LossTerm:
    """A mean or a sum in the loss."""

    count: float  # The number that it was divided by.
    factor: float  # The derivative of the loss by this term.
    by_class: bool = False
    items: float = 1  # What it is a mean over, without any later division. For a sum, it is 1.


class BackwardPass(NamedTuple):
    site: Site
    forward: Site
    rows: int
    ddp: DdpModes  # The wrappers that the forward pass went through.
    terms: list[LossTerm]
    has_batch_norm: bool
    is_under_no_sync: bool  # The backward call is, whatever the forward pass was.
    unhooked: list[str]  # The wrapped weights on which DDP's hooks are no longer.


class OptimizerStep(NamedTuple):
    site: Site
    optimizer: Site
    options: dict[str, str]
    state: str
    names: list[str]
    rates: list[float]


@dataclass
class TrainingStep:
    """Everything that happens on one state of the weights, until they change."""

    weights: Sketches
    loads: list[Site]  # The calls of load_state_dict since the previous step.
    passes: list[BackwardPass] = field(default_factory=list)
    local: Sketches = field(default_factory=dict)  # The gradients as this rank computed them.
    reduced: Sketches = field(default_factory=dict)  # The gradients as the last backward pass left them.
    used: Sketches = field(default_factory=dict)  # The gradients before any clipping, or else `applied`.
    applied: Sketches = field(default_factory=dict)  # The gradients as an optimizer found them.
    after: Sketches = field(default_factory=dict)  # The weights after the optimizer's step.
    elements: int = 0
    updates: list[OptimizerStep] = field(default_factory=list)
    calls: list[Collective] = field(default_factory=list)
    early_clip: Site = None  # Where gradients were clipped before a collective sent them.
    scheduler: Site = None
    scheduler_steps: int = 0  # How often one has stepped since the previous step began.
    conversion: Site = None  # Where a module was first converted or moved since then.


class FinalWeights(NamedTuple):
    weights: Sketches


class OptimizerAudit(NamedTuple):
    optimizer: Site
    step: int
    stale: list[str]  # The shapes of tensors that the optimizer holds and the model does not have.
    idle: list[str]  # The names of parameters that get gradients, and that nothing updates.
    replaced_at: Site


class Checksums(NamedTuple):
    """Exact checksums at one point of a run on abreast's own API."""

    step: int
    what: Literal["weights", "data", "gradients"]
    sums: dict[str, int]
    site: Site
    rank_reads: list[Site]  # Where the script has read its rank or the number of workers since the previous point.
