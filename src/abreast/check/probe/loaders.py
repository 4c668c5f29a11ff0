"""Records the rows of each batch that a DataLoader gives, and ends a pass over it early to stay within the budget."""

import dis
import os
import sys
import time
import weakref
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, DistributedSampler, Subset, dataloader, get_worker_info
from torch.utils.data._utils import fetch

from abreast._utils import callsite
from abreast._utils.patching import Function, intercept, observe
from abreast.check import records, source
from abreast.check.probe import digests
from abreast.check.probe.budget import Budget, EpochLimit
from abreast.check.probe.datasets import DatasetInfo, as_indices, describe_sampler, length_of
from abreast.check.probe.model.forwards import MAX_ROWS, ForwardProbe
from abreast.check.probe.randomness import RngTracer
from abreast.check.probe.recording import emit, emit_once, guarded, user_site
from abreast.check.records import Ids, Site, joined
from abreast.data.fingerprint import settings

_KINDS = ("same-data", "same-order", "eval-leak", "padded-eval", "missed-data", "different-data", "partial-eval")
_OWNER_VARIABLE = "ABREAST_CHECK_LOADER"  # It tells a loader process which process and which pass it loads for.
_DETAILED_PASSES, _MAX_DETAILED_LOADERS = 3, 64
_TRACED_FETCHES = 2
_MAX_DRAINED, _DRAIN_SECONDS = 2_000_000, 2.0
_LOOP_OPCODES = {dis.opmap[name] for name in ("FOR_ITER", "SEND")}


@dataclass
class _LoaderPass:
    number: int
    data: DatasetInfo
    limit: EpochLimit | None
    is_detailed: bool  # Its rows are recorded. That is done only in the first passes over each loader.
    drawn: deque[Any] = field(default_factory=deque)  # The indices of the batches that are still being loaded.
    taken: int = 0
    rows: int = 0
    is_closed: bool = False
    is_cut: bool = False


class LoaderProbe:
    def __init__(self, budget: Budget, rng: RngTracer, forwards: ForwardProbe) -> None:
        self._budget = budget
        self._rng = rng
        self._forwards = forwards
        self._sites: weakref.WeakKeyDictionary[Any, Site] = weakref.WeakKeyDictionary()
        self._epochs: weakref.WeakKeyDictionary[Any, _LoaderPass] = weakref.WeakKeyDictionary()
        self._sent: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._opening: _LoaderPass | None = None  # The pass whose __iter__ is running.
        self._fetching: _LoaderPass | None = None  # The pass whose __next__ is running.
        self._passes: Counter[Site] = Counter()
        self._passes_by_loader: Counter[tuple[Site, int | None]] = Counter()
        self._fetches: Counter[int] = Counter()

    def install(self) -> None:
        for cls in (DataLoader, DistributedSampler, Subset):
            observe(cls, "__init__", after=self._on_created)
        observe(DistributedSampler, "set_epoch", self._on_set_epoch)
        observe(DistributedSampler, "__iter__", self._on_shuffle)
        observe(DataLoader, "__iter__", self._before_iter, always=self._after_iter)
        observe(dataloader._BaseDataLoaderIter, "_next_index", after=self._on_indices)
        intercept(dataloader._BaseDataLoaderIter, "__next__", self._next_batch)
        for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
            intercept(fetcher, "fetch", self._fetch)

    @guarded(*_KINDS)
    def _on_created(self, _result: None, instance: Any, /, *_: Any, **__: Any) -> None:
        self._sites[instance] = user_site()
        if isinstance(instance, DistributedSampler):
            emit_once(records.SamplerCreated(self._sites[instance]))

    @guarded(*_KINDS)
    def _on_set_epoch(self, sampler: object, epoch: object) -> None:
        emit(records.SetEpochCall(user_site(), self._sites.get(sampler), repr(epoch), self._passes.total()))

    @guarded(*_KINDS)
    def _on_shuffle(self, sampler: DistributedSampler[Any]) -> None:
        if sampler.shuffle and self._opening is None and self._fetching is None:
            emit(records.SamplerShuffle(user_site(), sampler.seed + sampler.epoch, self._budget.passes))

    @guarded(*_KINDS)
    def _before_iter(self, loader: DataLoader[Any]) -> None:
        if not self._forwards.depth:
            with self._rng.paused():
                self._start_epoch(loader, user_site())

    def _start_epoch(self, loader: DataLoader[Any], site: Site) -> None:
        data = DatasetInfo(loader.dataset)
        self._passes[site] += 1
        self._passes_by_loader[site, data.length] += 1
        number, is_first = self._passes.total(), self._passes[site] == 1
        batches = None if data.is_stream else length_of(loader._index_sampler)
        name = str(digests.digest_bytes(f"{site} {self._passes[site]}".encode(errors="replace")))
        limit = EpochLimit(self._budget, name, batches, keeps_surplus=source.loop_runs_to_its_end(site))
        is_early = self._passes_by_loader[site, data.length] <= _DETAILED_PASSES
        is_detailed = is_early and len(self._passes_by_loader) < _MAX_DETAILED_LOADERS
        self._opening = _LoaderPass(number, data, limit if self._budget.config.shorten else None, is_detailed)
        os.environ[_OWNER_VARIABLE] = f"{os.getpid()} {number} {int(is_first)}"
        start = records.EpochStart(
            number=number,
            site=site,
            loader=self._sites.get(loader, site),
            batches=batches,
            sampler=None if data.is_stream else describe_sampler(loader._index_sampler, self._sites),
            source=data.fingerprint() if is_detailed else "",
            holds_samples=is_detailed and data.holds_samples,
            length=data.length,
            subset=data.subsets_fingerprint() if is_detailed else "",
            subset_site=self._sites.get(data.subsets[-1]) if data.subsets else None,
            reshuffles=data.reshuffles,
            unsent=self._unsent_settings(loader),
            optimizers=self._budget.optimizers,
        )
        emit(start)
        if not is_first:
            self._fetches[number] = _TRACED_FETCHES

    def _unsent_settings(self, loader: DataLoader[Any]) -> list[str]:
        if not loader.persistent_workers:
            return []
        now = settings(loader.dataset)
        if loader._iterator is None:  # Its processes are about to start.
            self._sent[loader] = now
        return [name for name, value in now if (name, value) not in self._sent.get(loader, now)]

    @guarded(*_KINDS)
    def _after_iter(self, _token: None, iterator: object) -> None:
        if self._opening is not None and iterator is not None:
            self._epochs[iterator] = self._opening
        self._opening = None

    def _on_indices(self, drawn: Any, iterator: object) -> None:
        epoch = self._opening or self._epochs.get(iterator)  # Loader processes get indices before __iter__ returns.
        if drawn is not None and epoch is not None:
            epoch.drawn.append(list(drawn) if isinstance(drawn, list) else drawn)

    def _next_batch(self, original: Function, iterator: Any) -> Any:
        if (epoch := self._epochs.get(iterator)) is None:
            return original(iterator)
        with self._rng.paused():
            if self._must_cut(epoch, iterator):
                raise StopIteration
            outer, self._fetching = self._fetching, epoch
            self._forwards.depth += 1
            try:
                batch = original(iterator)
            except StopIteration:
                self._close(epoch, joined([]))
                raise
            finally:
                self._forwards.depth -= 1
                self._fetching = outer
            self._on_batch(epoch, batch, in_order=getattr(iterator, "_in_order", True))
        return batch

    @guarded(*_KINDS)
    def _must_cut(self, epoch: _LoaderPass, iterator: Any) -> bool:
        if self._budget.is_out_of_time:
            self._budget.wait_to_be_killed()
        if epoch.limit is None or epoch.is_closed:
            return epoch.is_cut
        if not epoch.limit.allows_another(epoch.taken) and _caller_handles_the_end():
            epoch.is_cut = True
            self._close(epoch, self._drain(epoch, iterator) if epoch.is_detailed else None)
        return epoch.is_cut

    def _drain(self, epoch: _LoaderPass, iterator: Any) -> Ids | None:
        """Return the rest of the order that the sampler has begun, without starting another pass over it."""
        if epoch.data.is_stream or (batches := length_of(iterator)) is None:
            return None
        deadline, rest, count = time.monotonic() + _DRAIN_SECONDS, [], 0
        for drawn in chain(epoch.drawn, islice(iterator._sampler_iter, batches)):
            if (indices := as_indices(drawn)) is None or count > _MAX_DRAINED or time.monotonic() > deadline:
                return None
            rest.append(epoch.data.translate(indices))
            count += len(indices)
        return joined(rest)

    @guarded(*_KINDS)
    def _close(self, epoch: _LoaderPass, rest: Ids | None) -> None:
        if not epoch.is_closed:
            epoch.is_closed = True
            emit(records.EpochEnd(epoch.number, epoch.is_cut, rest))

    @guarded(*_KINDS)
    def _on_batch(self, epoch: _LoaderPass, batch: Any, *, in_order: bool) -> None:
        drawn = as_indices(epoch.drawn.popleft()) if epoch.drawn and not epoch.data.is_stream else None
        parts = digests.parts_of(batch)
        count = len(drawn) if drawn is not None and len(drawn) > 1 else next(map(digests.rows_in, parts), 0)
        indices = fields = None
        known: dict[int, Ids] = {}
        if epoch.is_detailed:
            indices = None if drawn is None else epoch.data.translate(drawn)
            whole = [part for part in parts if digests.rows_in(part) == count]
            if whole and epoch.rows < MAX_ROWS and in_order:
                known = {id(part): digests.row_digests(part) for part in whole}
                fields = np.stack([known[id(part)] for part in whole], axis=1)
        shapes = hash(tuple(tuple(getattr(part, "shape", ())[1:]) for part in parts))
        is_early = epoch.is_detailed or epoch.taken < 32
        digest = digests.whole_digest(parts, known) if is_early else 0
        emit(records.LoadedBatch(epoch.number, digest, count, drawn if is_early else None, indices, fields, shapes))
        epoch.taken += 1
        epoch.rows += count

    def _fetch(self, original: Function, fetcher: Any, indices: Any) -> Any:
        if (number := self._pass_to_trace()) is None:
            return original(fetcher, indices)
        with self._rng.tracing_fetch(number, {"dataset": fetcher.dataset, "collate_fn": fetcher.collate_fn}):
            return original(fetcher, indices)

    @guarded("same-randomness")
    def _pass_to_trace(self) -> int | None:
        if get_worker_info() is not None and _OWNER_VARIABLE in os.environ:
            owner, number, is_first = map(int, os.environ[_OWNER_VARIABLE].split())
            if not is_first:
                return None
            emit_once(records.LoaderOwner(owner))
        elif self._fetching is not None:
            number = self._fetching.number
        else:
            return None
        self._fetches[number] += 1
        return number if self._fetches[number] <= _TRACED_FETCHES else None


def _caller_handles_the_end() -> bool:
    """Return whether a loop, or code that catches StopIteration, asks for the batch. A bare `next` would raise."""
    frame = sys._getframe(1)
    while frame.f_back is not None and not callsite.is_users(frame.f_code.co_filename):
        frame = frame.f_back
    code = frame.f_code
    return code.co_code[frame.f_lasti] in _LOOP_OPCODES or "StopIteration" in code.co_names or frame.f_back is None
