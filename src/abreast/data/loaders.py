"""Prefetching: the same portions, made ahead of time by other processes."""

import os
import pickle
import shutil
import warnings
from collections.abc import Generator, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torch.utils.data._utils import worker as torch_worker

from abreast.data.feed import Feed, Portion
from abreast.errors import AbreastError
from abreast.lifetime import die_with_parent

_ROOMY_BYTES = 1 << 30


def portions(feed: Feed) -> Generator[Portion, None, None]:
    # An iterator may hold an open file, whose position forked processes would share.
    if not feed.loaders or not feed.source.repeatable:
        yield from feed.produce()
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")  # Every worker would repeat it.
        loader = DataLoader(
            _Turns(feed),
            batch_size=None,
            num_workers=feed.loaders,
            collate_fn=_unchanged if _shared_memory_is_roomy() else pickle.dumps,
            generator=torch.Generator(),  # Or it would draw from the global one.
        )
        results = iter(loader)
    try:
        for result in results:
            portion = pickle.loads(result) if isinstance(result, bytes) else result
            if isinstance(portion, AbreastError):
                raise portion
            yield portion
    finally:
        del results  # Stops the processes now, even if a traceback keeps this frame.


class _Turns(IterableDataset[Portion | AbreastError]):
    def __init__(self, feed: Feed) -> None:
        self._feed = feed

    def __iter__(self) -> Iterator[Portion | AbreastError]:
        die_with_parent(os.getppid())
        loader = get_worker_info()
        assert loader is not None
        # A data set that splits itself among loaders would change with their number.
        torch_worker._worker_info = None
        try:
            yield from self._feed.produce(loader.id, loader.num_workers)
        except AbreastError as error:
            yield error  # The DataLoader would bury its message in a traceback.


def _unchanged(portion: Any) -> Any:
    return portion


def _shared_memory_is_roomy() -> bool:
    """torch passes tensors through /dev/shm, and crashes when it is full. Bytes go through a pipe."""
    return not os.path.isdir("/dev/shm") or shutil.disk_usage("/dev/shm").free >= _ROOMY_BYTES
