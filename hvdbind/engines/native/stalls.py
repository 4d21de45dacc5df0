"""Notices ops that wait too long, and says for whom and where."""

from __future__ import annotations

import json
import logging
import math
import operator
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Callable, NamedTuple

from hvdbind.bootstrap import stall_clock
from hvdbind.bootstrap.settings import StallLimits
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.ops import lowest, mask_of, name_mask, name_ranks, ranks_in
from hvdbind.engines.native import wording
from hvdbind.status import posting, reports
from hvdbind.status.board import LongWait
from hvdbind.status.verdict import as_text

if TYPE_CHECKING:
    from hvdbind._native import Engine, Survey

MOST_TITLES = 6
LONG_SECONDS = 1.0  # after which a rank tells the others where it waits
POSTED_SECONDS = 0.3  # after which a wait goes on the board
DEFERENCE_SECONDS = 1.0  # in which the lowest waiting rank may report first, as users watch its log
ECHO_SECONDS = 2.0  # after which a rank whose claim has not come back reports by itself
CLAIMS_KEPT = 64

_CLAIM = "claim "  # begins such a note
_EXCHANGE = "the exchange of op names"
_LIBRARIES = {
    *("hvdbind", "torch", "tensorflow", "keras", "tf_keras", "mxnet", "jax", "optax"),
    *("contextlib", "queue", "threading"),  # in which we wait
}


class Wait(NamedTuple):
    identity: Hashable  # the same on all ranks
    titles: Sequence[str]
    awaited: int | str  # ranks, or someone else by name
    waiting: int
    seconds: float = 0.0  # before it was first seen


class StallInspector:
    def __init__(
        self, core: Engine, rank: int, limits: StallLimits, runs_by_itself: Callable[[], bool]
    ) -> None:
        """`runs_by_itself` says whether a framework might submit an op from an unseen thread."""
        self._core, self._rank, self._runs_by_itself = core, rank, runs_by_itself
        self._long = min(LONG_SECONDS, min(limits) / 2) if min(limits) < math.inf else math.inf
        self._reporter = _Reporter(core, rank)
        self._matches = Ages(rank, limits, self._sites, self._reporter)
        self._transfers = Ages(rank, limits, self._sites, self._reporter)
        self._messages = Ages(rank, limits, self._sites, None)
        self._survey: Survey = core.survey()
        self._declared = "", "", 0
        self._longest_match = 0.0
        self._posted: list[tuple[str, int | str]] = []
        self.hear = self._reporter.hear

    def look(self) -> None:
        """Reports the waits that are due, and raises at the shutdown limit."""
        self._reporter.report_unanswered()
        self._survey = self._core.survey()
        if not self._silent_relay(1 << self._rank):  # or the survey is out of date
            self._longest_match = self._matches.check(self._match_waits())
        self._transfers.check(self._transfer_waits())
        is_long = max(self._messages.check(self._message_waits()), self._longest_match) > self._long
        state = (self._own_site(), *self._blocker()) if is_long else ("", "", 0)
        if state != self._declared:
            self._declared = state
            self._core.declare_waiting(*state)
        self._post_waits()

    def _post_waits(self) -> None:
        """For `hvdrun --status`. Those that hold up a thread come first."""
        all_ages = self._messages, self._transfers, self._matches
        found = [each for ages in all_ages for each in ages.older_than(POSTED_SECONDS)]
        if len(found) > 1:
            blocking = {wording.title(waiter.label) for waiter in self._core.waiters()}
            found.sort(key=lambda each: blocking.isdisjoint(each[0].titles))
        found = found[:MOST_TITLES]
        if (
            gist := [(_listing(wait.titles[:1]), wait.awaited) for wait, _ in found]
        ) != self._posted:
            self._posted, now = gist, time.monotonic()
            posting.post(
                waits=[
                    LongWait(title, who if isinstance(who, str) else ranks_in(who), now - seconds)
                    for (title, who), (_, seconds) in zip(gist, found)
                ]
            )

    def _silent_relay(self, ranks: int) -> str | None:
        """One that stands between any of those ranks and the matcher."""
        hosts = (host for host, below in self._survey.silent_relays.items() if below & ranks)
        return next(map(wording.silent_relay, hosts), None)

    def _match_waits(self) -> Iterator[Wait]:
        for op in sorted(self._survey.unmatched, key=lambda op: op.arrival):
            awaited = self._silent_relay(op.missing) or op.missing
            yield Wait(op.arrival, [wording.title(op.label)], awaited, op.present, op.seconds)

    def _transfer_waits(self) -> Iterator[Wait]:
        if transfer := self._survey.transfer:
            slow, titles = 1 << transfer.slow_rank, list(map(wording.title, transfer.labels))
            yield Wait(str(transfer.serial), titles, slow, mask_of(transfer.ranks) & ~slow)

    def _message_waits(self) -> Iterator[Wait]:
        survey, alone = self._survey, 1 << self._rank
        if relay := self._silent_relay(alone):
            yield Wait(
                "relay", list(map(wording.title, survey.cut_off)) or [_EXCHANGE], relay, alone
            )
        elif survey.full_relay:
            yield Wait("sending", [_EXCHANGE], wording.silent_relay(survey.full_relay), alone)
        elif survey.full_rank is not None:
            yield Wait("sending", [_EXCHANGE], 1 << survey.full_rank, alone)

    def _blocker(self) -> tuple[str, int]:
        """The title and the number of the op that all of the program waits for, if there is one."""
        for waiter in reversed(self._core.waiters()):  # a signal handler's wait comes last
            if _is_only_thread(waiter.thread) and not self._runs_by_itself():
                return wording.title(waiter.label), waiter.op
        return "", 0

    def _own_site(self) -> str:
        return _site_of(waiter.thread for waiter in self._core.waiters())

    def _sites(self) -> dict[int, str]:
        known = self._survey.call_sites.items()
        sites = {rank: site for site, ranks in known for rank in ranks_in(ranks)}
        return {**sites, self._rank: self._own_site()}


def _site_of(threads: Iterable[int]) -> str:
    """The innermost line of the user's code in the first of the threads, or in the main one.

    It is found only once a rank has waited long, so that no op pays for it.
    """
    # A variable with all the frames would include its own, and that cycle would keep their tensors.
    candidates = [*threads, threading.main_thread().ident or 0]
    innermost = next(filter(None, map(sys._current_frames().get, candidates)), None)
    for frame, line in traceback.walk_stack(innermost) if innermost else ():
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            return f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
    return "the end of its program"


def _is_only_thread(thread: int) -> bool:
    """Our own threads aside, as they submit nothing."""
    ours = (other.ident for other in threading.enumerate() if other.name.startswith("hvdbind"))
    return set(sys._current_frames()).difference(ours) == {thread}


class _Report(NamedTuple):
    text: str
    awaited: int  # the ranks

    def make(self) -> None:
        """Only the rank that reports looks for them."""
        warn(f"{as_text(self.text)}\n{reports.locate(ranks_in(self.awaited))}".rstrip())


class _OwnClaim(NamedTuple):
    number: int
    report: _Report
    deadline: float


class _Reporter:
    """Has one rank report a stall, whichever ranks are stopped.

    Each rank that finds a report due publishes a claim to it. All ranks read the claims in one
    order, and the first claim wins.
    """

    def __init__(self, core: Engine, rank: int) -> None:
        self.claimed: set[Hashable] = set()
        self._core, self._rank = core, rank
        self._own: list[_OwnClaim] = []
        self._count = 0
        self._winners: deque[list[Hashable]] = deque(maxlen=CLAIMS_KEPT)

    def claim(self, report: _Report, due: list[Hashable], covered: list[Hashable]) -> None:
        """The report is needed if one of `due` is unclaimed. It also tells of `covered`."""
        self._count += 1
        self._own.append(_OwnClaim(self._count, report, time.monotonic() + ECHO_SECONDS))
        self._core.publish(_CLAIM + json.dumps([self._rank, self._count, due, covered]))

    def hear(self, note: str) -> None:
        if not note.startswith(_CLAIM):
            return
        sender, number, due, covered = json.loads(note.removeprefix(_CLAIM))
        if wins := not self.claimed.issuperset(due):
            self._winners.append(due + covered)
            self.claimed = {stall for claim in self._winners for stall in claim}
        if sender == self._rank and self._own and self._own[0].number == number:
            own = self._own.pop(0)
            if wins:
                own.report.make()

    def report_unanswered(self) -> None:
        while self._own and time.monotonic() > self._own[0].deadline:
            self._own.pop(0).report.make()


def warn(report: str) -> None:
    logging.getLogger("hvdbind").warning("hvdbind: %s", report)


class Ages:
    """With no `reporter`, the waits are ones that keep this rank from reaching the others."""

    def __init__(
        self,
        rank: int,
        limits: StallLimits,
        sites: Callable[[], dict[int, str]],
        reporter: _Reporter | None,
    ) -> None:
        self._rank, self._limits, self._sites, self._reporter = rank, limits, sites, reporter
        self._current: dict[Hashable, Wait] = {}
        self._since: dict[Hashable, float] = {}
        self._reported: set[Hashable] = set()

    def check(self, waits: Iterable[Wait]) -> float:
        """Takes all current waits, and returns the longest. Raises at the shutdown limit."""
        now = stall_clock.now()
        current = self._current = {wait.identity: wait for wait in waits}
        self._since = {key: self._since.get(key, now - w.seconds) for key, w in current.items()}
        self._reported.intersection_update(current)
        longest = now - min(self._since.values(), default=now)
        report, shutdown = self._limits
        if longest <= min(report, shutdown):
            return longest

        def older_than(limit: float) -> list[Wait]:
            return [wait for wait, _ in self.older_than(limit)]

        ours = [wait for wait in older_than(report) if lowest(wait.waiting) == self._rank]
        left = older_than(report + min(report, DEFERENCE_SECONDS))
        claimed = self._reporter.claimed if self._reporter else set()
        if due := {wait.identity for wait in ours + left} - self._reported - claimed:
            stalled = older_than(report / 2)  # with those of the same step, which are about due
            covered = {wait.identity for wait in stalled}
            self._reported.update(covered)
            text = f"stalled for {report:g} s: {self._describe(stalled)}"
            masks = (wait.awaited for wait in stalled if isinstance(wait.awaited, int))
            found = _Report(text, reduce(operator.or_, masks, 0))
            if self._reporter:
                self._reporter.claim(found, list(due), list(covered - due))
            else:
                found.make()
        if expired := older_than(shutdown):
            raise HorovodInternalError(
                f"stalled for {shutdown:g} s, which is "
                f"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS: {self._describe(expired)}"
            )
        return longest

    def older_than(self, seconds: float) -> list[tuple[Wait, float]]:
        """With the age of each."""
        now = stall_clock.now() if self._since else 0
        ages = ((self._current[key], now - since) for key, since in self._since.items())
        return [(wait, age) for wait, age in ages if age > seconds]

    def _describe(self, waits: list[Wait]) -> str:
        titles: dict[int | str, list[str]] = {}
        waiting = 0
        for wait in waits:
            titles.setdefault(wait.awaited, []).extend(wait.titles)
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


def _listing(titles: Sequence[str]) -> str:
    more = len(titles) - MOST_TITLES
    return ", ".join(titles[:MOST_TITLES]) + (f" and {more} more" if more > 0 else "")
