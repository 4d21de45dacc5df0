"""Explains a transfer that does not move, which MPI and Gloo cannot.

A rank that is kept waiting asks for heartbeats through the coordinator, and each rank's listening
thread answers with how far that rank has come. One that is silent or behind is the cause. If all
answer and none moves, the cause is the network.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from hvdbind._native import RankLost, running_seconds
from hvdbind.bootstrap import settings
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.ops import name_ranks
from hvdbind.control.store import Store

ASK_SECONDS = 0.25  # between requests for heartbeats
SILENT_SECONDS = 1.0
_ASK, _HEARTBEAT = "heartbeats, please", "heartbeat"

Serial = tuple[int, int]  # a transfer's place in the order that all ranks share


class Heartbeat(NamedTuple):
    serial: Serial = (0, 0)  # of the last transfer begun
    finished: bool = True
    exchanges: int = 0
    heard: float = -math.inf


class FailureDetector:
    def __init__(self, store: Store, rank: int) -> None:
        self.exchanges = 0  # that have ended, which shows that data moves
        self._store = store
        self._rank = rank
        self._ranks: tuple[int, ...] = ()  # of the last transfer begun
        self._link_seconds = settings.link_seconds()
        self._own = Heartbeat()
        self._heartbeats: dict[int, Heartbeat] = {}
        self._last_serials: dict[tuple[int, ...], Serial] = {}
        self._asked = -math.inf
        self._answered: tuple[object, float] = None, -math.inf
        self._began = self._stuck_since = 0.0
        self._stuck_at: object = None
        store.on_entry = self._hear

    def _hear(self, sender: int, key: str) -> None:
        if key == _ASK:
            self._asked = running_seconds()
            self.answer()
        elif key == _HEARTBEAT:
            serial, finished, exchanges = self._store.entries[key]
            self._heartbeats[sender] = Heartbeat(serial, finished, exchanges, running_seconds())

    def answer(self) -> None:
        said, when = self._answered
        heartbeat = self._own.serial, self._own.finished, self.exchanges
        if heartbeat != said or running_seconds() - when > ASK_SECONDS / 2:
            self._answered = heartbeat, running_seconds()
            self._store.publish(_HEARTBEAT, heartbeat)

    def _ask_for_heartbeats(self, unless_within: float) -> None:
        if running_seconds() - self._asked > unless_within:
            self._asked = running_seconds()
            self._store.publish(_ASK, None)

    def begin(self, ranks: tuple[int, ...], serial: Serial) -> None:
        self._ranks, self._own = ranks, Heartbeat(serial, finished=False)
        self._last_serials[ranks] = serial
        self._began, self._stuck_at = running_seconds(), None

    def finish(self) -> None:
        self._own = Heartbeat(self._own.serial, finished=True)

    def _has_finished(self, rank: int, serial: Serial) -> bool:
        last = self._heartbeats.get(rank, Heartbeat())
        return (last.serial, last.finished) >= (serial, True)

    def lost(self) -> int | None:
        """The first member to have gone in the middle of a transfer. Later ones are its victims."""
        ranks, serial = self._ranks, self._own.serial
        gone = (rank for rank in self._store.gone if rank in ranks)
        return next((rank for rank in gone if not self._has_finished(rank, serial)), None)

    def blame(self) -> int | None:
        """The rank that holds the transfer up, once that is known. Raises if it cannot end."""
        self._store.check()
        if self.lost() is not None:
            raise RankLost
        ranks, serial = self._ranks, self._own.serial
        now = running_seconds()
        if now - self._began > ASK_SECONDS:
            self._ask_for_heartbeats(ASK_SECONDS)
        if now - self._began < ASK_SECONDS + SILENT_SECONDS:
            return None
        busy = [rank for rank in ranks if not self._has_finished(rank, serial)]
        heartbeats = [self._heartbeats.get(rank, Heartbeat()) for rank in busy]
        for rank, heartbeat in zip(busy, heartbeats):
            late = heartbeat.serial < serial or now - heartbeat.heard > SILENT_SECONDS
            if late and rank != self._rank:
                self._stuck_at = None
                return rank
        if (state := [heartbeat.exchanges for heartbeat in heartbeats]) != self._stuck_at:
            self._stuck_at, self._stuck_since = state, now
        elif now - self._stuck_since > self._link_seconds:
            raise HorovodInternalError(
                f"no data has moved between {name_ranks(ranks)} for {self._link_seconds:g} s, "
                f"which is {settings.LINK_TIMEOUT}. Check the network between their hosts."
            )
        return None

    def see_peers_through(self, seconds: float) -> None:
        """Waits for the peers to finish with us, as closing may discard what we sent."""

        def all_through() -> bool:
            return all(
                rank == self._rank or rank in self._store.gone or self._has_finished(rank, serial)
                for ranks, serial in self._last_serials.items()
                for rank in ranks
            )

        self.answer()
        give_up = running_seconds() + seconds
        while not self._store.wait_for(all_through, 0.02) and running_seconds() < give_up:
            self._ask_for_heartbeats(0.02)
