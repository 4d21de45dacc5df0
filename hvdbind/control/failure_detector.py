"""Explains a transfer that does not move, which MPI and Gloo cannot.

A rank that is kept waiting asks for heartbeats through the coordinator, and each rank's listening
thread answers with how far that rank has come. One that is silent or behind is the cause. If all
answer and none moves, the cause is the network.
"""

from __future__ import annotations

import math
import time
from typing import Callable, NamedTuple

from hvdbind.bootstrap import settings
from hvdbind.contract.errors import HorovodInternalError, name_ranks
from hvdbind.contract.transport import Context, RankLost
from hvdbind.control.store import Store

ASK_SECONDS = 0.25  # between requests for heartbeats
SILENT_SECONDS = 1.0
_ASK, _HEARTBEAT = "heartbeats, please", "heartbeat"


class Heartbeat(NamedTuple):
    serial: int = 0  # of the last transfer begun
    finished: bool = True
    exchanges: int = 0
    heard: float = -math.inf


class FailureDetector:
    def __init__(self, store: Store, rank: int, count_exchanges: Callable[[], int]) -> None:
        self._store = store
        self._rank = rank
        self._count_exchanges = count_exchanges
        self._link_seconds = settings.link_seconds()
        self._own = Heartbeat()
        self._heartbeats: dict[int, Heartbeat] = {}
        self._last_serials: dict[tuple[int, ...], int] = {}
        self._asked = -math.inf
        self._answered: tuple[object, float] = None, -math.inf
        self._began = self._stuck_since = 0.0
        self._stuck_at: object = None
        store.on_entry = self._hear

    def _hear(self, sender: int, key: str) -> None:
        if key == _ASK:
            self._asked = time.monotonic()
            self.answer()
        elif key == _HEARTBEAT:
            serial, finished, exchanges = self._store.entries[key]
            self._heartbeats[sender] = Heartbeat(serial, finished, exchanges, time.monotonic())

    def answer(self) -> None:
        said, when = self._answered
        heartbeat = self._own.serial, self._own.finished, self._count_exchanges()
        if heartbeat != said or time.monotonic() - when > ASK_SECONDS / 2:
            self._answered = heartbeat, time.monotonic()
            self._store.publish(_HEARTBEAT, heartbeat)

    def _ask_for_heartbeats(self, unless_within: float) -> None:
        if time.monotonic() - self._asked > unless_within:
            self._asked = time.monotonic()
            self._store.publish(_ASK, None)

    def begin(self, ranks: tuple[int, ...], serial: int) -> None:
        self._own = Heartbeat(serial, finished=False)
        self._last_serials[ranks] = serial
        self._began, self._stuck_at = time.monotonic(), None

    def finish(self) -> None:
        self._own = Heartbeat(self._own.serial, finished=True)

    def _has_finished(self, rank: int, serial: int) -> bool:
        last = self._heartbeats.get(rank, Heartbeat())
        return (last.serial, last.finished) >= (serial, True)

    def lost(self, context: Context) -> int | None:
        """The first member to have gone in the middle of a transfer. Later ones are its victims."""
        ranks, serial, _ = context
        gone = (rank for rank in self._store.gone if rank in ranks)
        return next((rank for rank in gone if not self._has_finished(rank, serial)), None)

    def on_delay(self, context: Context, _suspect: int) -> None:
        self._store.check()
        if (lost := self.lost(context)) is not None:
            raise RankLost(lost)
        ranks, serial, report = context
        now = time.monotonic()
        if now - self._began > ASK_SECONDS:
            self._ask_for_heartbeats(ASK_SECONDS)
        if now - self._began < ASK_SECONDS + SILENT_SECONDS:
            return
        busy = [rank for rank in ranks if not self._has_finished(rank, serial)]
        heartbeats = [self._heartbeats.get(rank, Heartbeat()) for rank in busy]
        for rank, heartbeat in zip(busy, heartbeats):
            late = heartbeat.serial < serial or now - heartbeat.heard > SILENT_SECONDS
            if late and rank != self._rank:
                self._stuck_at = None
                report(rank)
                return
        if (state := [heartbeat.exchanges for heartbeat in heartbeats]) != self._stuck_at:
            self._stuck_at, self._stuck_since = state, now
        elif now - self._stuck_since > self._link_seconds:
            raise HorovodInternalError(
                f"no data has moved between {name_ranks(ranks)} for {self._link_seconds:g} s, "
                f"which is {settings.LINK_TIMEOUT}. Check the network between their hosts."
            )

    def see_peers_through(self, seconds: float) -> None:
        """Waits for the peers to finish with us, as closing may discard what we sent."""

        def all_through() -> bool:
            return all(
                rank == self._rank or rank in self._store.gone or self._has_finished(rank, serial)
                for ranks, serial in self._last_serials.items()
                for rank in ranks
            )

        self.answer()
        give_up = time.monotonic() + seconds
        while not self._store.wait_for(all_through, 0.02) and time.monotonic() < give_up:
            self._ask_for_heartbeats(0.02)
