"""A library as the core calls it, with each delay and failure traced to a rank or a link."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Callable, Protocol, runtime_checkable

from hvdbind._native import RankLost
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.ops import mask_of
from hvdbind.control.failure_detector import FailureDetector, Serial
from hvdbind.control.store import Store

POLL_SECONDS = 0.05
EXPLAIN_SECONDS = 1.0  # for the coordinator to say who has gone, once a connection has broken
PARTING_SECONDS = 2.0

Part = tuple[int, memoryview]  # a peer, and the bytes for it or the place for those from it


class LibraryError(Exception):
    """The library has failed, in its own words."""


class Library(Protocol):
    """What a library must do to carry a job's data."""

    def start(self, sends: list[Part], receives: list[Part]) -> None:
        """Begins the one exchange under way. Parts between two ranks pair up in order."""

    def finish(self, timeout: float) -> bool:
        """Whether the exchange has ended."""

    def close(self) -> None:
        """Abandons any exchange."""


@runtime_checkable
class SummingLibrary(Library, Protocol):
    """One whose own allreduce is faster than our exchange, for large float tensors."""

    def start_sum(self, memory: memoryview, dtype: str) -> None:
        """Begins it in place, on all of the job's ranks, as the one exchange under way."""


class Carrier:
    """csrc/transport/library.h says what the core expects of these methods.

    A rank whose transfer fails leaves the job, since the library may still hold part of it.
    """

    def __init__(self, library: Library, store: Store, rank: int, resources: ExitStack) -> None:
        self._library, self._store, self._resources = library, store, resources
        self._detector = FailureDetector(store, rank)
        self._problem = "a rank of this host has left"
        self._has_hung_up = False
        self.blame, self.end = self._detector.blame, self._detector.finish
        self.can_sum = isinstance(library, SummingLibrary)
        if isinstance(library, SummingLibrary):
            self.start_sum = library.start_sum

    def on_departure(self, tell: Callable[[int], None]) -> None:
        """Passes on the ranks whose connection to the coordinator has ended, now and later."""
        self._store.on_departure = lambda rank: tell(1 << rank)
        tell(mask_of(self._store.gone))

    def check(self) -> None:
        """Raises if the coordinator is lost. Telling of our own hanging up would hide its cause."""
        if (failure := self._store.failure) and not self._has_hung_up:
            raise HorovodInternalError(failure)

    def begin(self, ranks: tuple[int, ...], serial: Serial) -> None:
        self._store.check()
        self._detector.begin(ranks, serial)

    def start(self, sends: list[Part], receives: list[Part]) -> None:
        try:
            self._library.start(sends, receives)
        except LibraryError as error:
            self._problem = str(error)
            raise RankLost from None

    def finish(self) -> bool:
        try:
            has_ended = self._library.finish(POLL_SECONDS)
        except LibraryError as error:
            self._problem = str(error)
            raise RankLost from None
        self._detector.exchanges += has_ended
        return has_ended

    def recover(self) -> int:
        """Returns the rank that was lost."""
        self._store.wait_for(lambda: self._detector.lost() is not None, EXPLAIN_SECONDS)
        lost, failure = self._detector.lost(), self._store.failure
        self.abandon()
        if lost is None:
            broken = f"a connection to another rank has broken ({self._problem})."
            raise HorovodInternalError(failure or broken)
        return lost

    def abandon(self) -> None:
        self._has_hung_up = True
        self._store.close()
        self._store.on_departure = lambda rank: None  # which held the core
        self._resources.close()

    def close(self) -> None:
        if not self._store.failure:
            self._detector.see_peers_through(PARTING_SECONDS)
        self.abandon()
