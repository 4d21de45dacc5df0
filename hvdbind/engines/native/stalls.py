"""Notices ops that wait too long, and says for whom and where."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Callable, NamedTuple

from hvdbind.contract.errors import HorovodInternalError, name_ranks
from hvdbind.contract.settings import StallLimits
from hvdbind.engines.native import sites
from hvdbind.engines.native.matcher import Match, Matcher
from hvdbind.engines.native.messages import WAITING, Note, ranks_in
from hvdbind.engines.native.operation import Operation

MOST_TITLES = 6
LONG_SECONDS = 1.0  # after which a rank tells the others where it waits

_log = logging.getLogger("hvdbind")


class Wait(NamedTuple):
    identity: Hashable
    title: str
    missing: tuple[int, ...]
    waiting: tuple[int, ...]  # the first of them reports, so that there is one report


class Vigil:
    """`waiters` has the op that each thread waits for. `runs_by_itself` says whether a framework
    might submit an op from a thread that Python cannot see."""

    def __init__(
        self,
        rank: int,
        matcher: Matcher,
        limits: StallLimits,
        waiters: Mapping[int, Operation],
        runs_by_itself: Callable[[], bool],
    ) -> None:
        self._rank, self._matcher, self._waiters = rank, matcher, waiters
        self._runs_by_itself = runs_by_itself
        self._long = min(LONG_SECONDS, min(limits) / 2) if min(limits) < math.inf else math.inf
        self._matches = _Ages(rank, limits, self._sites)
        self._transfers = _Ages(rank, limits, self._sites)
        self._said: tuple[str, Match | None] = "", None

    def look(self, obstacle: int | None) -> Note | None:
        """Checks the ops that wait for arrivals. Returns what the others should hear, if new."""
        longest = self._matches.check(self._waits(obstacle))
        state = (self._own_site(), self._blocker()) if longest > self._long else ("", None)
        if state == self._said:
            return None
        site, blocker = self._said = state
        return WAITING, site, blocker and blocker.key

    def look_at_transfer(
        self, ranks: tuple[int, ...], serial: int, titles: list[str], slow: int
    ) -> None:
        others = tuple(rank for rank in ranks if rank != slow)
        self._transfers.check(Wait((serial, title), title, (slow,), others) for title in titles)

    def _waits(self, obstacle: int | None) -> Iterator[Wait]:
        if obstacle is not None:
            yield Wait("sending", "the exchange of op names", (obstacle,), (self._rank,))
        for match in self._matcher.pending.values():
            own = match.arrivals.get(self._rank)
            if own and not isinstance(own[1], str):
                missing = ranks_in(self._matcher.missing(match))
                yield Wait(match, match.title, missing, ranks_in(match.present))

    def _blocker(self) -> Match | None:
        for thread, operation in list(self._waiters.items()):
            if sites.is_only_thread(thread) and not self._runs_by_itself():
                return self._matcher.pending.get(operation.key)
        return None

    def _own_site(self) -> str:
        return sites.site_of(list(self._waiters))

    def _sites(self) -> dict[int, str]:
        return {**self._matcher.sites, self._rank: self._own_site()}


class _Ages:
    def __init__(self, rank: int, limits: StallLimits, sites: Callable[[], dict[int, str]]) -> None:
        self._rank, self._limits, self._sites = rank, limits, sites
        self._since: dict[Hashable, float] = {}
        self._reported: set[Hashable] = set()

    def check(self, waits: Iterable[Wait]) -> float:
        """Takes all current waits, and returns the longest. Raises at the shutdown limit."""
        now = time.monotonic()
        current = {wait.identity: wait for wait in waits}
        self._since = {identity: self._since.get(identity, now) for identity in current}
        self._reported.intersection_update(current)

        def older_than(limit: float) -> list[Wait]:
            return [current[key] for key, since in self._since.items() if now - since > limit]

        report, shutdown = self._limits
        ours = [wait for wait in older_than(report) if wait.waiting[0] == self._rank]
        if any(wait.identity not in self._reported for wait in ours):
            stalled = older_than(report / 2)  # with those of the same step, which are about due
            self._reported.update(wait.identity for wait in stalled)
            _log.warning("hvdbind: stalled for %g s: %s", report, self._describe(stalled))
        if expired := older_than(shutdown):
            raise HorovodInternalError(
                f"stalled for {shutdown:g} s, which is "
                f"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS: {self._describe(expired)}"
            )
        return now - min(self._since.values(), default=now)

    def _describe(self, waits: list[Wait]) -> str:
        titles: dict[tuple[int, ...], list[str]] = {}
        for wait in waits:
            titles.setdefault(wait.missing, []).append(wait.title)
        waiting = {rank for wait in waits for rank in wait.waiting}
        callers: dict[str, list[int]] = {}
        for rank, site in sorted(self._sites().items()):
            if site and rank in waiting:
                callers.setdefault(site, []).append(rank)
        return "; ".join(
            [
                *(f"waiting for {name_ranks(m)} in {_listing(t)}" for m, t in titles.items()),
                *(f"called by {name_ranks(ranks)} at {site}" for site, ranks in callers.items()),
            ]
        )


def _listing(titles: list[str]) -> str:
    more = len(titles) - MOST_TITLES
    return ", ".join(titles[:MOST_TITLES]) + (f" and {more} more" if more > 0 else "")
