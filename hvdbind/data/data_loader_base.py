"""A data loader's interface, and reading ahead in a thread."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

_POLL_SECONDS = 0.05


class BaseDataLoader:
    """The base of a loader that can be iterated over once for each epoch.

    A subclass gives the batches of one epoch in `_iterate`, and their number in `__len__`. It may
    change each batch in `_process_batch`.
    """

    def __len__(self) -> int:
        raise NotImplementedError

    def _iterate(self) -> Iterable[Any]:
        raise NotImplementedError

    def _process_batch(self, batch: Any) -> Any:
        """Runs on each batch, in the thread that takes it."""
        return batch

    def __iter__(self) -> Iterator[Any]:
        return map(self._process_batch, self._iterate())


class _EndOfEpoch(NamedTuple):
    error: BaseException | None


class _ReadAhead:
    """A thread that reads one epoch after another, until it is stopped or fails."""

    def __init__(self, loader: Any, batches: int) -> None:
        self.stopped = threading.Event()
        self._process = os.getpid()
        self._queue: queue.Queue[Any] = queue.Queue(batches)
        self._thread = threading.Thread(target=self._read, args=[loader], daemon=True)
        self._thread.start()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the loader has no thread, and starts its own."""
        return type(None), ()

    def is_reading(self) -> bool:
        """A fork leaves the thread behind."""
        return self._process == os.getpid() and not self.stopped.is_set()

    def _read(self, loader: Any) -> None:
        try:
            while all(map(self._put, loader._iterate())) and self._put(_EndOfEpoch(None)):
                pass
        except BaseException as error:
            self._put(_EndOfEpoch(error))

    def _put(self, item: Any) -> bool:
        while not self.stopped.is_set():
            with suppress(queue.Full):
                self._queue.put(item, timeout=_POLL_SECONDS)
                return True
        return False

    def epoch(self) -> Iterator[Any]:
        while not self.stopped.is_set():
            try:
                item = self._queue.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            if not isinstance(item, _EndOfEpoch):
                yield item
            elif item.error is not None:
                self.stop()
                raise item.error
            else:
                return

    def stop(self) -> None:
        self.stopped.set()
        self._thread.join()


class AsyncDataLoaderMixin:
    """Makes a BaseDataLoader read ahead in a thread. List it first among the bases.

    `async_loader_queue_size` is how many batches it reads ahead, and 0 turns the thread off. With
    `debug_data_loader` it prints a line for each batch. An iteration that is left early goes on
    from there the next time, as in Horovod. An error in `_iterate` is raised by the iteration.
    """

    def __init__(
        self,
        async_loader_queue_size: int = 64,
        debug_data_loader: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self.async_loader_queue_size = async_loader_queue_size
        self.debug_data_loader = debug_data_loader
        self._reader: _ReadAhead | None = None
        super().__init__(*args, **kwargs)

    def __iter__(self: Any) -> Iterator[Any]:
        size = self.async_loader_queue_size
        if size > 0 and not (self._reader and self._reader.is_reading()):
            self._reader = _ReadAhead(self, size)
        for number, batch in enumerate(self._reader.epoch() if size > 0 else self._iterate()):
            if self.debug_data_loader:
                print(f"{type(self).__name__} gives batch {number}.")
            yield self._process_batch(batch)

    def close_async_loader(self) -> None:
        """Ends the thread, and drops the batches that it has read. Iterating starts anew."""
        if self._reader:
            self._reader.stop()
