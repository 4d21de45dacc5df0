"""Gloo, through torch.distributed. The default process group is left alone."""

from __future__ import annotations

import ctypes
import os
import queue
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any, Callable

from hvdbind.bootstrap import settings
from hvdbind.bootstrap.torch_store import dist, torch
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.transports.carrier import LibraryError, Part

FOREVER = timedelta(days=365)  # a slow peer is for the engine to judge
ABANDON_SECONDS = 0.2
_DATA, _NEVER_SENT = 0, 1  # tags

_groups: weakref.WeakSet[GlooLibrary] = weakref.WeakSet()


class _Store(dist.Store):
    """Lets Gloo's ranks meet through the coordinator, so that no store of torch's has to listen."""

    def __init__(self, publish: Callable[[str, Any], None], fetch: Callable[[str], Any]) -> None:
        super().__init__()
        self._publish, self._fetch = publish, fetch

    def set(self, key: str, value: Any) -> None:
        self._publish(f"gloo {key}", bytes(value))

    def get(self, key: str) -> bytes:
        return bytes(self._fetch(f"gloo {key}"))

    def wait(self, keys: list[str], timeout: object = None) -> None:
        for key in keys:
            self.get(key)


class GlooLibrary:
    """Gloo's waits cannot be polled or resumed, so a thread of our own sits in them."""

    def __init__(
        self, rank: int, size: int, address: str,
        publish: Callable[[str, Any], None], fetch: Callable[[str], Any],
    ) -> None:  # fmt: skip
        gloo = dist.ProcessGroupGloo
        options = gloo._Options()
        options._timeout = timedelta(seconds=settings.link_seconds())
        self._store = _Store(publish, fetch)
        try:
            with _starting_polite_threads():
                options._devices, options._threads = [gloo.create_device(hostname=address)], 1
                self._group = gloo(self._store, rank, size, options)
        except RuntimeError as error:
            raise HorovodInternalError(
                f"Gloo could not connect rank {rank}, at {address}, to its peers: {error} If the "
                "address is wrong, choose an interface with --network-interface."
            ) from None
        self._peers = [peer for peer in range(size) if peer != rank]
        self._works: queue.SimpleQueue[list[Any] | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._unfinished: list[Any] = []
        self._thread = threading.Thread(target=self._wait, name="hvdbind gloo", daemon=True)
        self._thread.start()
        _groups.add(self)

    def start(self, sends: list[Part], receives: list[Part]) -> None:
        try:
            for post, parts in [(self._group.recv, receives), (self._group.send, sends)]:
                for peer, memory in parts:
                    data = torch.frombuffer(memory, dtype=torch.uint8)
                    self._unfinished.append(post([data], peer, _DATA))
        except RuntimeError as error:
            raise LibraryError(error) from None
        self._works.put(self._unfinished)

    def start_sum(self, memory: memoryview, dtype: str) -> None:
        data = torch.frombuffer(memory, dtype=getattr(torch, dtype))
        options = dist.AllreduceOptions()
        options.timeout = FOREVER
        self._unfinished.append(self._group.allreduce([data], options))
        self._works.put(self._unfinished)

    def _wait(self) -> None:
        while works := self._works.get():
            try:
                for work in works:
                    work.wait(FOREVER)
            except RuntimeError as error:
                self._outcomes.put(str(error))
            else:
                self._outcomes.put(None)

    def finish(self, timeout: float) -> bool:
        try:
            problem = self._outcomes.get(timeout=timeout)
        except queue.Empty:
            return False
        if problem is not None:
            raise LibraryError(problem)
        self._unfinished = []
        return True

    def close(self) -> None:
        # A wait that times out closes all of the group's connections, so none writes any more.
        for peer in self._peers if self._unfinished else ():
            with suppress(RuntimeError):
                self._group.recv([torch.empty(1)], peer, _NEVER_SENT).wait(timedelta(seconds=0.001))
        self._works.put(None)
        self._thread.join(ABANDON_SECONDS)  # Gloo never ends the wait for a half-sent message
        if self._thread.is_alive():
            _never_free(self._group)  # which would wait for that
        self._unfinished = []
        self._group = None


@contextmanager
def _starting_polite_threads() -> Iterator[None]:
    """Threads that are started within it do not take a busy core at the moment that they wake.

    Gloo's event loop spins while another of its threads holds a connection's lock. If it has taken
    that thread's core, it spins for a whole time slice.
    """
    with ExitStack() as restore:
        with suppress(OSError):  # a sandbox may have no such policy
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                restore.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _never_free(group: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))


def _disown() -> None:
    """A forked child has none of Gloo's threads, and would wait for them if it freed a group."""
    for library in _groups:
        _never_free(library._group)


os.register_at_fork(after_in_child=_disown)
