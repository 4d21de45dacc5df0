"""Decides which ops run and which fail.

The matcher is a pure function of the events it is fed. Every rank feeds it the same events in the
same order, so all reach the same verdicts in the same order, and nobody has to announce them.
"""

from __future__ import annotations

from hvdbind.contract.errors import name_ranks
from hvdbind.contract.ops import ALLREDUCE, BARRIER
from hvdbind.engines.native.messages import (
    DEPARTED,
    JOIN,
    TIMES,
    WAITING,
    Arrival,
    Event,
    Key,
    ranks_in,
    title,
)
from hvdbind.engines.native.mismatch import explain_mismatch


class Match:
    """The arrivals under one key. Once the matcher returns it, it is a verdict."""

    __slots__ = ("arrivals", "error", "key", "present", "serial")

    def __init__(self, key: Key) -> None:
        self.key = key
        self.arrivals: dict[int, Arrival] = {}  # by rank, in order of arrival
        self.present = 0  # the same ranks as a mask
        self.error: str | None = None
        self.serial = 0

    @property
    def title(self) -> str:
        return title(self.key, next(iter(self.arrivals.values()))[1])


class Matcher:
    def __init__(self) -> None:
        self.pending: dict[Key, Match] = {}
        self.departures: dict[int, str] = {}
        self.sites: dict[int, str] = {}  # of the ranks that have waited long
        self.times: dict[int, dict[str, float]] = {}
        self._blocked: dict[int, Match] = {}  # ranks that can submit nothing until that op ends
        self._gone = 0
        self._joined = 0
        self._serial = 0

    def feed(self, sender: int, events: list[Event]) -> list[Match]:
        verdicts: list[Match] = []
        self._blocked.pop(sender, None)
        for event in events:
            if event[0] == DEPARTED:
                verdicts += self._depart(*event[1:])
            elif event[0] == WAITING:
                verdicts += self._wait(sender, *event[1:])
            elif event[0] == TIMES:
                self.times[sender] = event[1]
            else:
                self._arrive(sender, event, verdicts)
        return verdicts

    def is_clear(self) -> bool:
        """Whether one equal arrival from every rank would make that op run, and no other."""
        return not (self.pending or self._gone)

    def skip(self) -> int:
        """Stands for being fed those arrivals. Returns the op's serial."""
        self._serial += 1
        return self._serial

    def missing(self, match: Match) -> int:
        """The ranks that an op is waiting for, as a mask."""
        return match.key[0] & ~(match.present | self._joined)

    def _arrive(self, sender: int, arrival: Arrival, verdicts: list[Match]) -> None:
        key = arrival[0]
        match = self.pending.get(key)
        if match is None:
            match = self.pending[key] = Match(key)
        match.arrivals[sender] = arrival
        match.present |= 1 << sender
        if key[0] & self._gone:
            verdicts.append(self._abandon(match))
        elif key[1] == JOIN:
            verdicts += self._join(match)
        elif not self.missing(match):
            verdicts.append(self._decide(match, _objection(match)))

    def _join(self, join: Match) -> list[Match]:
        self._joined = join.present
        ready = [m for m in self.pending.values() if m is not join and not self.missing(m)]
        verdicts = [self._decide(match, _objection(match)) for match in ready]
        if not self.missing(join):
            verdicts.append(self._decide(join, None))
        return verdicts

    def _wait(self, sender: int, site: str, key: Key | None) -> list[Match]:
        self.sites[sender] = site
        if key in self.pending and sender in self.pending[key].arrivals:
            self._blocked[sender] = self.pending[key]
        stuck = self._deadlocked()
        cycle = "; ".join(
            f"rank {rank} is at {self.sites[rank]}, waiting for "
            f"{name_ranks(ranks_in(self.missing(match)))} in {match.title}"
            for rank, match in sorted(stuck.items())
        )
        error = f"Deadlock: {cycle}. Every member must make the same calls."
        return [self._decide(match, error) for match in dict.fromkeys(stuck.values())]

    def _deadlocked(self) -> dict[int, Match]:
        """The blocked ranks that each need another of them."""
        stuck = {r: m for r, m in self._blocked.items() if self.pending.get(m.key) is m}
        while True:
            mask = sum(1 << rank for rank in stuck)
            still = {rank: match for rank, match in stuck.items() if self.missing(match) & mask}
            if len(still) == len(stuck):
                return stuck
            stuck = still

    def _depart(self, rank: int, how: str) -> list[Match]:
        self.departures.setdefault(rank, how)
        self._gone |= 1 << rank
        return [self._abandon(m) for m in list(self.pending.values()) if m.key[0] & self._gone]

    def _abandon(self, match: Match) -> Match:
        gone = ranks_in(match.key[0] & self._gone)
        rank = next(rank for rank in self.departures if rank in gone)  # later ones are victims
        error = f"{match.title} needs rank {rank}, which {self.departures[rank]}."
        return self._decide(match, error)

    def _decide(self, match: Match, error: str | None) -> Match:
        del self.pending[match.key]
        if match.key[1] == JOIN:
            self._joined = 0
        self._serial += 1
        match.serial = self._serial
        match.error = error
        return match


def _objection(match: Match) -> str | None:
    first, *others = match.arrivals.values()
    signature = first[1]
    for other in others:
        if other[1] != signature:
            return explain_mismatch(match.title, {r: a[1] for r, a in match.arrivals.items()})
    if isinstance(signature, str):
        return signature
    joined = match.key[0] & ~match.present
    if joined and signature[0] not in (ALLREDUCE, BARRIER):
        return (
            f"{match.title} cannot run: {name_ranks(ranks_in(joined))} called join(). "
            f"Until every rank has joined, {signature[0]} is not supported; allreduce is."
        )
    return None
