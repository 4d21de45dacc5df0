"""Notes that any rank publishes and all of them read in one order, sorted by topic."""

from __future__ import annotations

import json
import threading
from collections import defaultdict
from typing import TYPE_CHECKING, Any, Callable

from hvdbind.bootstrap.settings import StallLimits
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.ops import lowest
from hvdbind.engines.native import wording
from hvdbind.engines.native.stalls import Ages, Wait

if TYPE_CHECKING:
    from hvdbind._native import Engine

POLL_SECONDS = 0.05
_START = "bulletin "  # of such a note, among the engine's own
_ANYONE = "another rank"


class Bulletin:
    def __init__(self, core: Engine, rank: int, limits: StallLimits) -> None:
        self._core, self._rank, self._limits = core, rank, limits
        self._subscribers: dict[str, Callable[[Any], None]] = {}
        self._unread: dict[str, list[Any]] = defaultdict(list)
        self._news = threading.Condition()

    def publish(self, topic: str, content: Any) -> None:
        self._core.publish(_START + json.dumps([topic, content]))

    def subscribe(self, topic: str, hear: Callable[[Any], None]) -> None:
        with self._news:
            self._subscribers[topic] = hear
            for content in self._unread.pop(topic, ()):
                hear(content)

    def hear(self, note: str) -> None:
        if note.startswith(_START):
            topic, content = json.loads(note.removeprefix(_START))
            with self._news:
                (self._subscribers.get(topic) or self._unread[topic].append)(content)
                self._news.notify_all()

    def wait_for(self, condition: Callable[[], object], title: str, seconds: float) -> None:
        ages = Ages(self._rank, self._limits, dict, None)
        wait = Wait(title, [title], _ANYONE, 1 << self._rank)
        self._core.expect_notes(True)
        try:
            while not self._comes_soon(condition):
                self._check_members(title)
                if ages.check([wait]) > seconds:
                    raise HorovodInternalError(wording.timed_out(title, seconds, _ANYONE))
        finally:
            self._core.expect_notes(False)

    def _comes_soon(self, condition: Callable[[], object]) -> bool:
        with self._news:
            return bool(self._news.wait_for(condition, POLL_SECONDS))

    def _check_members(self, title: str) -> None:
        """Nothing says which rank's note is awaited, so the death of any ends the wait."""
        if failure := self._core.failure():
            raise HorovodInternalError(wording.Wording(self._rank).of_the_rank(failure))
        if lost := self._core.departures().lost:
            raise HorovodInternalError(
                f"{title} may need rank {lowest(lost)}, which {wording.DIED}."
            )
