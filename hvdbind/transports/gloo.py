"""Gloo as a wire, through torch.distributed. The user's default process group is left alone."""

from __future__ import annotations

import ctypes
import os
import queue
import threading
import weakref
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Any, Callable

from hvdbind import _native
from hvdbind.contract import settings
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.transports.network.wire import Part, WireBroken
from hvdbind.transports.party import Party

try:
    import torch
except ImportError as error:
    raise HorovodInternalError(
        f"Gloo comes with torch, whatever framework you train with, and it does not import "
        f"({error}). Run: pip install 'torch>=2.1'"
    ) from None

dist: Any = torch.distributed

FOREVER = timedelta(days=365)  # a slow peer is for the engine to judge
ABANDON_SECONDS = 0.2
_DATA, _NEVER_SENT = 0, 1  # tags

_groups: weakref.WeakSet[GlooWire] = weakref.WeakSet()


class _Store(dist.Store):
    """Lets Gloo's ranks meet through the hub, so that no store of torch's has to listen."""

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


class GlooWire:
    """Gloo's waits cannot be polled or resumed, so a thread of our own sits in them."""

    name = "gloo"

    def __init__(
        self, rank: int, size: int, address: str,
        publish: Callable[[str, Any], None], fetch: Callable[[str], Any],
    ) -> None:  # fmt: skip
        gloo = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._threads = [gloo.create_device(hostname=address)], 1
        options._timeout = timedelta(seconds=settings.link_seconds())
        self._store = _Store(publish, fetch)
        try:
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
                for peer, address, nbytes in parts:
                    data = torch.frombuffer(_native.view(address, nbytes), dtype=torch.uint8)
                    self._unfinished.append(post([data], peer, _DATA))
        except RuntimeError as error:
            raise WireBroken(error) from None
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
            raise WireBroken(problem)
        self._unfinished = []
        return True

    def close(self) -> None:
        # A wait that times out closes all of the group's connections, so none writes any more.
        for peer in self._peers if self._unfinished else ():
            with suppress(RuntimeError):
                self._group.recv([torch.empty(1)], peer, _NEVER_SENT).wait(timedelta(seconds=0.001))
        self._works.put(None)
        self._thread.join(ABANDON_SECONDS)  # Gloo never ends the wait for a half-sent message
        self._unfinished = []
        self._group = None


def share_through_torch(party: Party, value: bytes) -> bytes:
    """Under torchrun, whose ranks have only its store to meet at."""
    if party.size == 1:
        return value
    store, key = _torchruns_store(), f"hvdbind {party.token}"
    if party.rank == 0:
        store.set(key, value)
    return bytes(store.get(key))


@cache
def _torchruns_store() -> Any:
    return next(dist.rendezvous("env://"))[0]


def _disown() -> None:
    """A forked child has none of Gloo's threads, and would wait for them if it freed a group."""
    for wire in _groups:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(wire._group))


os.register_at_fork(after_in_child=_disown)
