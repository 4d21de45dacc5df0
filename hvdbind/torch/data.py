"""Dividing data among ranks and their DataLoader workers, with no padding and no duplicates.

Before `init()` it goes by the launcher's variables. It works under fork and spawn alike.
Shares may be uneven: end the epoch with `hvd.join()`.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from hvdbind.bootstrap import settings
from hvdbind.bootstrap.placement import topology
from hvdbind.common import job
from hvdbind.torch.orders import Pass, Reader

__all__ = ["shard", "worker_count", "worker_index"]

T = TypeVar("T")

_is_within_share = ContextVar("is_within_share", default=False)


def _reader() -> Reader:
    loader = get_worker_info()
    worker = (loader.id, loader.num_workers) if loader else (0, 1)
    if _is_within_share.get():
        return Reader(0, 1, *worker)
    known = job.running or settings.parent()
    place = known.place if known else topology()
    return Reader(place.rank, place.size, *worker)


def worker_index() -> int:
    """Returns this reader's index among all ranks' DataLoader workers, or outside one the rank."""
    return _reader().position


def worker_count() -> int:
    """Returns the number of readers that `worker_index` counts among."""
    return _reader().total


def shard(items: Any) -> Any:
    """This worker's share of `items`, which must come in the same order everywhere.

    Iterating picks the share of whichever worker iterates, so it may be made in the main process.
    The share of a sequence also has a length and indices: those of the worker that made it.
    A stream that divides itself among a DataLoader's workers is told that there is only one.

    Raises RuntimeError at the end of a pass, if another reader on this host had the same items in
    another order.
    """
    if isinstance(items, Set):
        raise TypeError("A set has a different order in each process. Pass sorted(items).")
    if isinstance(items, (_SequenceShare, _StreamShare)):
        return items
    caller = sys._getframe(1)
    site = f"{caller.f_code.co_filename}:{caller.f_lineno}"
    indexed = hasattr(items, "__getitem__") and hasattr(items, "__len__")
    if indexed and not isinstance(items, (Mapping, IterableDataset)):
        return _SequenceShare(items, site)
    if not isinstance(items, Iterable):
        raise TypeError(f"shard takes a sequence or an iterable, not {type(items).__name__}.")
    return _StreamShare(items, site)


class _StreamShare(IterableDataset[T]):
    def __init__(self, items: Iterable[T], site: str) -> None:
        self._items, self._site = items, site

    def __iter__(self) -> Iterator[T]:
        reader = _reader()
        this_pass = Pass(self._site, reader)
        everything = this_pass.watch(_undivided(self._items))
        yield from itertools.islice(everything, reader.position, None, reader.total)
        this_pass.finish()


def _undivided(items: Iterable[T]) -> Iterator[T]:
    """All the items of a stream, which sees no other reader for as long as its own code runs."""
    loader, end = get_worker_info(), object()
    own = (loader.id, loader.num_workers) if loader else (0, 1)
    stream = itertools.chain.from_iterable([items])  # which calls `iter` within the first `next`

    def pose_as(worker: int, workers: int) -> None:
        if loader:  # which is frozen
            object.__setattr__(loader, "id", worker)
            object.__setattr__(loader, "num_workers", workers)

    while True:
        outside = _is_within_share.set(True)
        pose_as(0, 1)
        try:
            item: Any = next(stream, end)
        finally:
            pose_as(*own)
            _is_within_share.reset(outside)
        if item is end:
            return
        yield item


class _SequenceShare(Generic[T]):
    def __init__(self, items: Any, site: str) -> None:
        self._items, self._site = items, site
        self._maker = _reader()
        self._makers_pass: Pass | None = self._begin(self._maker)

    def __getstate__(self) -> dict[str, Any]:
        """A worker may know less of the job than the rank that gives it this share."""
        self._indices()
        return vars(self)

    def _begin(self, reader: Reader) -> Pass:
        """Only plain lists are compared, since a dataset would have to load every item."""
        this_pass, items = Pass(self._site, reader), self._items
        if isinstance(items, (list, tuple)):
            this_pass.read_ahead(items)
        elif isinstance(items, (np.ndarray, Tensor)) and items.ndim == 1:
            this_pass.read_ahead(items.tolist())
        return this_pass

    def _indices(self) -> range:
        """They follow the job, which may have formed or changed since the share was made."""
        maker, current = self._maker, job.running
        if current:
            self._maker = maker._replace(rank=current.place.rank, ranks=current.place.size)
        if self._maker != maker:
            self._makers_pass = None
        return range(self._maker.position, len(self._items), self._maker.total)

    def __len__(self) -> int:
        return len(self._indices())

    def __getitem__(self, index: int | slice) -> Any:
        indices = self._indices()
        if isinstance(index, slice):
            return [self[chosen] for chosen in range(len(indices))[index]]
        if indices[index] == indices[-1] and (ended := self._makers_pass):
            self._makers_pass = None
            ended.finish()
        return self._items[indices[index]]

    def __iter__(self) -> Iterator[T]:
        reader, begun = _reader(), None
        if reader == self._maker:
            begun, self._makers_pass = self._makers_pass, None
        this_pass = begun or self._begin(reader)
        for index in range(reader.position, len(self._items), reader.total):
            yield self._items[index]
        this_pass.finish()
