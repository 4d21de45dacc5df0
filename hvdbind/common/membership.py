"""How a worker of an elastic job gets its place from hvdrun, in one generation after another."""

from __future__ import annotations

import logging
import sys
import time
from typing import Callable

from hvdbind.contract import settings
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.launch import Launch
from hvdbind.contract.ledger import HOLDS_STATE, SEEKS_PLACE, Notice, read_notice, tell_launcher

POLL_SECONDS = 0.01
NEWS_SECONDS = 1.0  # for the launcher to notice that a worker has ended


def enter(connect: Callable[[], None]) -> None:
    """Connects in the next generation, and again if a worker is lost meanwhile."""
    while settings.launch().worker is not None:
        launch = _take_place(settings.launch())
        try:
            connect()
        except HorovodInternalError as error:
            if not _await_notice(launch, lambda notice: notice.exited, NEWS_SECONDS):
                raise
            logging.getLogger("hvdbind").warning("hvdbind: trying again, after: %s", error)
        else:
            if launch.rank == 0:  # the others have the state once they have synced with it
                declare_state()
            return
    connect()


def _take_place(launch: Launch) -> Launch:
    def is_answer(notice: Notice) -> bool:
        placed = notice.generation > launch.generation and launch.worker in notice.members
        return placed or launch.worker in notice.dismissed

    tell_launcher(launch, SEEKS_PLACE, launch.generation)
    notice = _await_notice(launch, is_answer)  # the launcher reports and limits this wait
    if not notice or launch.worker not in notice.members:
        sys.exit(0)
    settings.adopt(notice.places[notice.members.index(launch.worker)])
    return settings.launch()


def _await_notice(
    launch: Launch, condition: Callable[[Notice], object], seconds: float = float("inf")
) -> Notice | None:
    give_up = time.monotonic() + seconds
    while not condition(notice := read_notice(str(launch.folder))):
        if time.monotonic() > give_up:
            return None
        time.sleep(POLL_SECONDS)
    return notice


def declare_state() -> None:
    tell_launcher(settings.launch(), HOLDS_STATE, None)


def is_outdated() -> bool:
    """Whether the launcher wants to add or remove workers."""
    launch = settings.launch()
    return launch.worker is not None and read_notice(str(launch.folder)).outdated
