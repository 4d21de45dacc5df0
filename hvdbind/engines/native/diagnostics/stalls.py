"""Notices ops that wait too long, and says for whom and where."""

from __future__ import annotations

import math
import time
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import partial
from typing import Callable, NamedTuple

from hvdbind.bootstrap import stall_clock
from hvdbind.bootstrap.settings import StallLimits
from hvdbind.contract.errors import HorovodInternalError, name_ranks
from hvdbind.contract.messages import REFUSAL, Key, Status, Waiting
from hvdbind.control.naming import lowest, mask_of, name_mask, name_silent_relay, ranks_in
from hvdbind.engines.native.diagnostics import call_sites
from hvdbind.engines.native.diagnostics.stall_reports import Reporter, warn
from hvdbind.engines.native.mailbox import Mailbox
from hvdbind.engines.native.operation import Operation

MOST_TITLES = 6
LONG_SECONDS = 1.0  # after which a rank tells the others where it waits
DEFERENCE_SECONDS = 1.0  # in which the lowest waiting rank may report first, as users watch its log
SCAN_SHARE = 0.03  # of the time, at most, goes into scanning the pending ops
_EXCHANGE = "the exchange of op names"


class Wait(NamedTuple):
    identity: Hashable
    titles: Callable[[], Iterable[str]]
    awaited: int | str  # ranks, or someone else by name
    waiting: int
    seconds: float = 0.0  # before it was first seen


class StallInspector:
    """`waiters` has the op that each thread waits for. `runs_by_itself` says whether a framework
    might submit an op from a thread that Python cannot see."""

    def __init__(
        self,
        rank: int,
        mailbox: Mailbox,
        limits: StallLimits,
        in_flight: Mapping[Key, Operation],
        waiters: Mapping[int, Operation],
        runs_by_itself: Callable[[], bool],
    ) -> None:
        self._rank, self._mailbox = rank, mailbox
        self._in_flight, self._waiters = in_flight, waiters
        self._runs_by_itself = runs_by_itself
        self._long = min(LONG_SECONDS, min(limits) / 2) if min(limits) < math.inf else math.inf
        self._reporter = Reporter(rank, mailbox)
        self._matches = Ages(rank, limits, self._sites, self._reporter)
        self._transfers = Ages(rank, limits, self._sites, self._reporter)
        self._messages = Ages(rank, limits, self._sites, None)
        self._status = Status({}, {}, {})
        self._said: tuple[str, Operation | None] = "", None
        self._longest_match = self._next_scan = 0.0

    def look(self) -> Waiting | None:
        """Checks the ops that wait for requests. Returns what the others should hear, if new."""
        self._reporter.settle()
        if time.monotonic() >= self._next_scan or not self._in_flight:
            before = time.thread_time()
            self._status = self._mailbox.status() if self._in_flight else Status({}, {}, {})
            if not self._silent_relay(1 << self._rank):  # or the status is out of date
                self._longest_match = self._matches.check(self._match_waits())
            self._next_scan = time.monotonic() + (time.thread_time() - before) / SCAN_SHARE
        is_long = max(self._messages.check(self._message_waits()), self._longest_match) > self._long
        state = (self._own_site(), self._blocker()) if is_long else ("", None)
        if state == self._said:
            return None
        site, blocker = self._said = state
        return Waiting(site, blocker.key if blocker else None)

    def look_at_transfer(
        self, ranks: tuple[int, ...], serial: int, titles: Callable[[], Iterable[str]], slow: int
    ) -> None:
        if self._reporter.is_waiting():
            self._mailbox.retry()
            self._mailbox.collect()
            self._reporter.settle()
        self._transfers.check([Wait(serial, titles, 1 << slow, mask_of(ranks) & ~(1 << slow))])

    def settle_claims(self) -> None:
        self._reporter.settle()

    def _silent_relay(self, ranks: int) -> str | None:
        """One that stands between any of those ranks and the matcher."""
        hosts = (host for host, below in self._status.silent.items() if below & ranks)
        return next(map(name_silent_relay, hosts), None)

    def _message_waits(self) -> Iterator[Wait]:
        def titles() -> list[str]:
            return [operation.title for operation in list(self._in_flight.values())] or [_EXCHANGE]

        alone = 1 << self._rank
        if relay := self._silent_relay(alone):
            yield Wait("relay", titles, relay, alone)
        elif self._mailbox.obstacle is not None:
            yield Wait("sending", lambda: [_EXCHANGE], self._mailbox.obstacle, alone)

    def _match_waits(self) -> Iterator[Wait]:
        for key, (since, present, missing, seconds) in self._status.pending.items():
            own = self._in_flight.get(key)
            if own and present >> self._rank & 1 and own.signature.kind != REFUSAL:
                awaited = (self._status.silent and self._silent_relay(missing)) or missing
                yield Wait((key, since), partial(_titles_of, own), awaited, present, seconds)

    def _blocker(self) -> Operation | None:
        for thread, operation in list(self._waiters.items()):
            if call_sites.is_only_thread(thread) and not self._runs_by_itself():
                return operation if operation.key in self._status.pending else None
        return None

    def _own_site(self) -> str:
        return call_sites.site_of(list(self._waiters))

    def _sites(self) -> dict[int, str]:
        known = self._status.call_sites.items()
        sites = {rank: site for site, ranks in known for rank in ranks_in(ranks)}
        return {**sites, self._rank: self._own_site()}


def _titles_of(operation: Operation) -> list[str]:
    return [operation.title]


class Ages:
    """With no `reporter`, the waits are ones that keep this rank from reaching the others."""

    def __init__(
        self,
        rank: int,
        limits: StallLimits,
        sites: Callable[[], dict[int, str]],
        reporter: Reporter | None,
    ) -> None:
        self._rank, self._limits, self._sites, self._reporter = rank, limits, sites, reporter
        self._since: dict[Hashable, float] = {}
        self._reported: set[Hashable] = set()

    def check(self, waits: Iterable[Wait]) -> float:
        """Takes all current waits, and returns the longest. Raises at the shutdown limit."""
        now = stall_clock.now()
        current = {wait.identity: wait for wait in waits}
        self._since = {key: self._since.get(key, now - w.seconds) for key, w in current.items()}
        self._reported.intersection_update(current)
        longest = now - min(self._since.values(), default=now)
        report, shutdown = self._limits
        if longest <= min(report, shutdown):
            return longest

        def older_than(limit: float) -> list[Wait]:
            return [current[key] for key, since in self._since.items() if now - since > limit]

        ours = [wait for wait in older_than(report) if lowest(wait.waiting) == self._rank]
        left = older_than(report + min(report, DEFERENCE_SECONDS))
        claimed = self._reporter.claimed if self._reporter else set()
        if due := {wait.identity for wait in ours + left} - self._reported - claimed:
            stalled = older_than(report / 2)  # with those of the same step, which are about due
            covered = {wait.identity for wait in stalled}
            self._reported.update(covered)
            text = f"stalled for {report:g} s: {self._describe(stalled)}"
            if self._reporter:
                self._reporter.claim(text, list(due), list(covered - due))
            else:
                warn(text)
        if expired := older_than(shutdown):
            raise HorovodInternalError(
                f"stalled for {shutdown:g} s, which is "
                f"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS: {self._describe(expired)}"
            )
        return longest

    def _describe(self, waits: list[Wait]) -> str:
        titles: dict[int | str, list[str]] = {}
        waiting = 0
        for wait in waits:
            titles.setdefault(wait.awaited, []).extend(wait.titles())
            waiting |= wait.waiting
        callers: dict[str, list[int]] = {}
        for rank, site in sorted(self._sites().items()):
            if site and waiting >> rank & 1:
                callers.setdefault(site, []).append(rank)
        return "; ".join(
            [
                *(f"waiting for {_name(who)} in {_listing(t)}" for who, t in titles.items()),
                *(f"called by {name_ranks(ranks)} at {site}" for site, ranks in callers.items()),
            ]
        )


def _name(awaited: int | str) -> str:
    return awaited if isinstance(awaited, str) else name_mask(awaited)


def _listing(titles: list[str]) -> str:
    more = len(titles) - MOST_TITLES
    return ", ".join(titles[:MOST_TITLES]) + (f" and {more} more" if more > 0 else "")
