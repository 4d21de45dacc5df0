"""Explains a transfer that does not move, which MPI and Gloo cannot.

A rank that is kept waiting calls the roll through the hub, and each rank's listening thread answers
with where it stands. One that is silent or behind is the cause. If all answer and none moves, the
cause is the network.
"""

from __future__ import annotations

import math
import time
from typing import Callable, NamedTuple

from hvdbind.contract import settings
from hvdbind.contract.errors import HorovodInternalError, name_ranks
from hvdbind.contract.transport import RankLost, Turn
from hvdbind.transports.network.log import NetworkLog

CALL_SECONDS = 0.25  # between roll calls
SILENT_SECONDS = 1.0
_CALL, _ANSWER = "roll call", "answer"


class Standing(NamedTuple):
    serial: int = 0  # of the last turn begun
    finished: bool = True
    exchanges: int = 0
    heard: float = -math.inf


class Watch:
    def __init__(self, log: NetworkLog, rank: int, count_exchanges: Callable[[], int]) -> None:
        self._log = log
        self._rank = rank
        self._count_exchanges = count_exchanges
        self._link_seconds = settings.link_seconds()
        self._own = 0, True
        self._standings: dict[int, Standing] = {}
        self._last_turns: dict[tuple[int, ...], int] = {}
        self._called = -math.inf
        self._answered: tuple[object, float] = None, -math.inf
        self._began = self._stuck_since = 0.0
        self._stuck_at: object = None
        log.on_entry = self._hear

    def _hear(self, sender: int, key: str) -> None:
        if key == _CALL:
            self._called = time.monotonic()
            self.answer()
        elif key == _ANSWER:
            serial, finished, exchanges = self._log.entries[key]
            self._standings[sender] = Standing(serial, finished, exchanges, time.monotonic())

    def answer(self) -> None:
        said, when = self._answered
        standing = (*self._own, self._count_exchanges())
        if standing != said or time.monotonic() - when > CALL_SECONDS / 2:
            self._answered = standing, time.monotonic()
            self._log.publish(_ANSWER, standing)

    def _call_roll(self, unless_within: float) -> None:
        if time.monotonic() - self._called > unless_within:
            self._called = time.monotonic()
            self._log.publish(_CALL, None)

    def begin(self, ranks: tuple[int, ...], serial: int) -> None:
        self._own = serial, False
        self._last_turns[ranks] = serial
        self._began, self._stuck_at = time.monotonic(), None

    def finish(self) -> None:
        self._own = self._own[0], True

    def _has_finished(self, rank: int, serial: int) -> bool:
        return self._standings.get(rank, Standing())[:2] >= (serial, True)

    def lost(self, turn: Turn) -> int | None:
        """The first member to have gone in the middle of the turn. Later ones are its victims."""
        ranks, serial, _ = turn
        gone = (rank for rank in self._log.gone if rank in ranks)
        return next((rank for rank in gone if not self._has_finished(rank, serial)), None)

    def on_delay(self, turn: Turn, _suspect: int) -> None:
        self._log.check()
        if (lost := self.lost(turn)) is not None:
            raise RankLost(lost)
        ranks, serial, report = turn
        now = time.monotonic()
        if now - self._began > CALL_SECONDS:
            self._call_roll(CALL_SECONDS)
        if now - self._began < CALL_SECONDS + SILENT_SECONDS:
            return
        busy = [rank for rank in ranks if not self._has_finished(rank, serial)]
        standings = [self._standings.get(rank, Standing()) for rank in busy]
        for rank, standing in zip(busy, standings):
            late = standing.serial < serial or now - standing.heard > SILENT_SECONDS
            if late and rank != self._rank:
                self._stuck_at = None
                report(rank)
                return
        if (state := [standing.exchanges for standing in standings]) != self._stuck_at:
            self._stuck_at, self._stuck_since = state, now
        elif now - self._stuck_since > self._link_seconds:
            raise HorovodInternalError(
                f"no data has moved between {name_ranks(ranks)} for {self._link_seconds:g} s, "
                f"which is {settings.LINK_TIMEOUT}. Check the network between their hosts."
            )

    def see_peers_through(self, seconds: float) -> None:
        """Waits for the peers to end their turns with us, as closing may discard what we sent."""

        def all_through() -> bool:
            return all(
                rank == self._rank or rank in self._log.gone or self._has_finished(rank, serial)
                for ranks, serial in self._last_turns.items()
                for rank in ranks
            )

        self.answer()
        give_up = time.monotonic() + seconds
        while not self._log.wait_for(all_through, 0.02) and time.monotonic() < give_up:
            self._call_roll(0.02)
