"""Notices ops that wait too long, and says for whom."""

from __future__ import annotations

import logging
import time
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from hvdbind.contract.errors import HorovodInternalError, name_ranks
from hvdbind.contract.settings import StallLimits

MOST_TITLES = 6

_log = logging.getLogger("hvdbind")


class Wait(NamedTuple):
    identity: Hashable
    title: str
    missing: tuple[int, ...]
    ours_to_report: bool  # true on one of the waiting ranks, so that there is one report


class StallWatch:
    def __init__(self, limits: StallLimits) -> None:
        self._limits = limits
        self._since: dict[Hashable, float] = {}
        self._reported: set[Hashable] = set()

    def check(self, waits: Iterable[Wait]) -> None:
        """Takes all the current waits. Raises once one of them has passed the shutdown limit."""
        now = time.monotonic()
        current = {wait.identity: wait for wait in waits}
        self._since = {identity: self._since.get(identity, now) for identity in current}
        self._reported.intersection_update(current)

        def older_than(limit: float) -> list[Wait]:
            return [current[key] for key, since in self._since.items() if now - since > limit]

        stalled = older_than(self._limits.report)
        if fresh := [w for w in stalled if w.ours_to_report and w.identity not in self._reported]:
            self._reported.update(wait.identity for wait in fresh)
            _log.warning("hvdbind: stalled for %g s: %s", self._limits.report, _describe(fresh))
        if expired := older_than(self._limits.shutdown):
            raise HorovodInternalError(
                f"stalled for {self._limits.shutdown:g} s, which is "
                f"HOROVOD_STALL_SHUTDOWN_TIME_SECONDS: {_describe(expired)}"
            )


def _describe(waits: list[Wait]) -> str:
    titles: dict[tuple[int, ...], list[str]] = {}
    for wait in waits:
        titles.setdefault(wait.missing, []).append(wait.title)
    return "; ".join(f"waiting for {name_ranks(m)} in {_listing(t)}" for m, t in titles.items())


def _listing(titles: list[str]) -> str:
    more = len(titles) - MOST_TITLES
    return ", ".join(titles[:MOST_TITLES]) + (f" and {more} more" if more > 0 else "")
