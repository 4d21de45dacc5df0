"""Divides data among ranks and their DataLoader workers, with no padding and no duplicates.

These functions count the ranks of the job, and before `init()` the launched ones. They work under
fork and spawn alike. Shares may be uneven, so end the epoch with `hvd.join()`.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import multiprocessing
import os
import sys
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from contextvars import ContextVar
from itertools import islice
from pathlib import Path, PurePath
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.utils.data import IterableDataset, get_worker_info

from hvdbind.bootstrap import settings
from hvdbind.bootstrap.placement import topology
from hvdbind.common import job

__all__ = ["shard", "worker_count", "worker_index"]

# Finds out that two readers of the same data have it in different orders.
#
# A DataLoader's workers cannot communicate, and a rank need not finish a pass that another one
# does. So nobody waits: each reader notes its first passes in a temporary file, and at the end of a
# pass reads the notes of the others on its host. Items that differ, as after a random crop, prove
# nothing.

T = TypeVar("T")

MOST_PASSES = 4  # that one reader notes for one call of `shard` in the source
_SAMPLE = 64  # how many of an array's values, or of a pass's first items, are looked at
_PARTS = 16  # the same for a list, a dict or an object

_exhausted: set[tuple[str, Reader]] = set()  # which have had their passes


class Reader(NamedTuple):
    """A rank, or one of its DataLoader's workers."""

    rank: int = 0
    ranks: int = 1
    worker: int = 0
    workers: int = 1

    @property
    def position(self) -> int:
        """Ranks come first, so shares stay exact if they have different numbers of workers."""
        return self.worker * self.ranks + self.rank

    @property
    def total(self) -> int:
        return self.workers * self.ranks


class _Note(NamedTuple):
    """A pass has one note when it begins, and another, with all the fields, if it ends."""

    first: int
    items: int | None = None  # a digest that is the same in any order
    order: int | None = None


class Pass:
    """One reader's pass over all the items. `site` is where the program has called `shard`."""

    def __init__(self, site: str, reader: Reader) -> None:
        self._site = site
        self._note = _Note(0)
        self._file: Path | None = None
        if reader.total > 1 and (site, reader) not in _exhausted:
            with suppress(OSError, psutil.Error):  # without a place for notes, nothing is compared
                file = _file_for(site, reader)
                if sum(note.order is None for note in _read(file)) < MOST_PASSES:
                    self._file = file
                else:
                    _exhausted.add((site, reader))

    def watch(self, items: Iterable[T]) -> Iterable[T]:
        return self._digesting(items) if self._file else items

    def read_ahead(self, items: Iterable[Any]) -> None:
        """For items that are at hand, and that the program may then take in any order."""
        for _ in self._digesting(items) if self._file else ():
            pass

    def _digesting(self, items: Iterable[T]) -> Iterator[T]:
        head: list[int] = []
        total = order = 0
        for item in items:
            digest = _digest(item)
            if not head:
                self._write(_Note(digest))
            if len(head) < _SAMPLE:
                head.append(digest)
            total, order = total + digest**2, hash((order, digest))
            yield item
        if 2 * len(set(head)) > len(head):  # or chance could make two random streams look shuffled
            self._note = _Note(head[0], total, order)

    def finish(self) -> None:
        """Raises if another reader had these items in another order, and never in this one."""
        file, note = self._file, self._note
        if not file or note.order is None:
            return
        own = _read(file)
        if note not in own:
            self._write(note)
        for other in file.parent.glob(f"{file.name.partition('.')[0]}.*"):
            theirs = _read(other)
            rivals = (rival for rival in theirs if rival.items == note.items)
            if not _may_have(theirs, note) and not all(_may_have(own, r) for r in rivals):
                raise RuntimeError(
                    f"shard, at {self._site}, was given the same items in different orders on two "
                    "ranks or DataLoader workers, so some were read twice and others never. "
                    "Shuffle with the same seed everywhere, or shuffle what shard returns."
                )

    def _write(self, note: _Note) -> None:
        with suppress(OSError), open(str(self._file), "a") as file:
            file.write(f"{json.dumps(note)}\n")


def _may_have(notes: list[_Note], wanted: _Note) -> bool:
    """Whether a reader has made that pass, or has begun one that starts alike and not ended it."""
    are_begun = [note.order is None for note in notes if note.first == wanted.first]
    return wanted in notes or are_begun.count(True) > are_begun.count(False)


def _read(file: Path) -> list[_Note]:
    try:
        *lines, _unfinished = file.read_text().split("\n")
    except OSError:
        return []
    return [_Note(*json.loads(line)) for line in lines]


def _file_for(site: str, reader: Reader) -> Path:
    """Its name starts alike for all who share the data, and ends with the process of the rank."""
    launch, parent = settings.launch(), multiprocessing.parent_process()
    is_worker = torch.utils.data.get_worker_info()
    rank = psutil.Process(parent.pid if parent and is_worker else None)
    # With `init(comm=...)`, the launcher's other ranks may be a job with data of its own.
    is_whole_launch = reader.ranks > 1 and launch.size in (None, reader.ranks)
    job = (launch.job or rank.ppid()) if is_whole_launch else rank.pid
    sharers = repr((job, launch.generation, site, reader.total))
    name = hashlib.sha256(sharers.encode()).hexdigest()[:16]
    return _folder() / f"{name}.{reader.position}.{rank.pid}"


def _folder() -> Path:
    """This user's own, without the notes of ranks that have ended."""
    folder = Path(tempfile.gettempdir(), f"hvdbind-orders-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(folder)
    for file in folder.iterdir():
        if file.suffix[1:].isdecimal() and not psutil.pid_exists(int(file.suffix[1:])):
            file.unlink(missing_ok=True)
    return folder


def _digest(item: Any, depth: int = 3) -> int:
    """Of enough of an item to tell it from most others. It is the same in every process."""
    if isinstance(item, (str, int, float, PurePath, np.generic)):
        return zlib.crc32(str(item).encode(errors="replace"))
    if isinstance(item, bytes):
        return zlib.crc32(item)
    if isinstance(item, torch.Tensor):
        with suppress(TypeError, RuntimeError):  # NumPy cannot view every tensor
            item = item.numpy()
    if isinstance(item, np.ndarray) and not item.dtype.hasobject:
        return zlib.crc32(item.flat[:: 1 + item.size // _SAMPLE].tobytes())
    if isinstance(item, (list, tuple)):
        parts: Iterable[Any] = item[:: 1 + len(item) // _PARTS]
    else:
        parts = (item if isinstance(item, dict) else getattr(item, "__dict__", {})).values()
    return hash(tuple(_digest(part, depth - 1) for part in islice(parts, _PARTS if depth else 0)))


# The shares.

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
    """Returns this reader's share of `items`, a sequence or an iterable.

    Each item goes to exactly one of the ranks' DataLoader workers, or to one rank where there are
    no workers. The items must come in the same order everywhere. Iterating picks the share of
    whichever worker iterates, so the share may be made in the main process. The share of a sequence
    also has a length and indices, which are those of the reader that made it.

    A stream that divides itself among a DataLoader's workers is told that there is only one. Every
    reader then reads that whole stream, so shard the list of its files instead.

    Raises RuntimeError at the end of a pass, if another reader on this host had the same items in
    another order. That check covers streams, lists, tuples and one-dimensional arrays in their
    first four passes, and keeps a few lines for each in the temporary folder `hvdbind-orders-UID`.
    It does not see readers on other hosts, a map-style dataset, or items that also differ between
    readers, as after a random crop. After `init(comm=...)`, and under Horovod's `horovodrun
    --gloo`, it compares only a rank's own workers.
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
