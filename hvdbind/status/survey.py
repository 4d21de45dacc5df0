"""Finds out what each rank of a job is doing: from this host's board, and from the other hosts'.

It takes a limited time, whatever has become of the ranks, their hosts and the coordinator.
"""

from __future__ import annotations

import json
import time
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from hvdbind.control import links
from hvdbind.status.board import (
    LAUNCHING,
    LEFT,
    STARTING,
    Boards,
    Contact,
    Notice,
    Slot,
    find_process,
)
from hvdbind.status.history import Activity, Unsettled, read_activity
from hvdbind.status.stacks import Frame, Stack, parse

STACKS_SECONDS = 0.9
HOSTS_SECONDS = 1.2
POLL_SECONDS = 0.005

# A rank's state is one of these, or its phase if it has no engine of ours that tells more.
COMPUTING, WAITING, JOINED = "computing", "waiting", "joined"
STOPPED, DEAD, UNREACHABLE = "stopped", "dead", "unreachable"
ABSENT = "absent"  # it has yet to call init(), for all that is known


class Wait(NamedTuple):
    title: str
    awaited: Sequence[int] | str  # ranks, or someone else by name
    seconds: float


class RankStatus(NamedTuple):
    rank: int | None  # a new worker of an elastic job has none
    state: str
    host: str | None = None
    pid: int | None = None
    generation: int = 0
    size: int | None = None
    phase_seconds: float = 0.0
    skipped_steps: int = 0
    activity: Activity | None = None
    waits: Sequence[Wait] = ()
    stacks: Sequence[Stack] = ()

    @classmethod
    def from_json(cls, fields: list[Any]) -> RankStatus:
        *plain, activity, waits, stacks = fields
        if activity:
            activity = Activity(*activity[:-1], activity[-1] and Unsettled(*activity[-1]))  # type: ignore[call-arg]
        stacks = [Stack(thread, [Frame(*frame) for frame in frames]) for thread, frames in stacks]
        return cls(*plain, activity, [Wait(*wait) for wait in waits], stacks)  # type: ignore[call-arg]


class HostSurvey:
    """Asks this host's ranks at once, so that they answer while the caller does something else."""

    def __init__(self, boards: Boards, job: str, stacks_of: Sequence[int] | None) -> None:
        """`stacks_of` lists the ranks whose stacks are wanted. None stands for all."""
        boards.keep_only(job)
        self.notices = {slot: each for slot, each in boards.notices().items() if each.job == job}
        ranks = {slot: each for slot, each in self.notices.items() if each.phase != LAUNCHING}
        self._found = {slot: _status_of(slot, notice) for slot, notice in ranks.items()}
        self._awaited = [
            slot
            for slot, status in self._found.items()
            if status.state not in (STOPPED, DEAD)
            if stacks_of is None or status.rank in stacks_of
        ]
        self._asked = time.monotonic()
        for slot in self._awaited:
            slot.ask_for_stacks(ranks[slot].doorbell, self._asked)

    def finish(self) -> list[RankStatus]:
        while True:
            self._awaited = [slot for slot in self._awaited if not self._take_stacks(slot)]
            if not self._awaited or time.monotonic() > self._asked + STACKS_SECONDS:
                return list(self._found.values())
            time.sleep(POLL_SECONDS)

    def _take_stacks(self, slot: Slot) -> bool:
        if (text := slot.stacks(self._asked)) is not None:
            names = (slot.notice() or self.notices[slot]).threads
            self._found[slot] = self._found[slot]._replace(stacks=parse(text, names))
        return text is not None


def _status_of(slot: Slot, notice: Notice) -> RankStatus:
    now, process = time.monotonic(), find_process(notice.pid)
    activity = read_activity(slot) if notice.has_history else None
    if not process or process.birth != notice.birth:
        state = DEAD
    elif process.is_stopped:
        state = STOPPED
    elif notice.phase in (STARTING, LEFT) or not activity:
        state = notice.phase
    else:
        state = JOINED if activity.has_joined else WAITING if activity.is_waiting else COMPUTING
    return RankStatus(
        notice.rank, state, notice.host, notice.pid, notice.generation, notice.size,
        now - notice.since, notice.skipped_steps, activity,
        [Wait(title, awaited, now - since) for title, awaited, since in notice.waits],
    )  # fmt: skip


def pack(statuses: Sequence[RankStatus]) -> bytes:
    return zlib.compress(json.dumps(statuses).encode(), 1)


def survey_job(
    boards: Boards, job: str, stacks_of: Sequence[int] | None, only_once: bool = False
) -> list[RankStatus]:
    """Every rank, in order. With `only_once`, none if another host has made such a survey."""
    here = HostSurvey(boards, job, stacks_of)
    notices = sorted(here.notices.values(), key=lambda each: (-each.generation, -each.since))
    contact = next((notice.contact for notice in notices if notice.contact), None)
    afar = _ask(contact, stacks_of, only_once) if contact else []
    return [] if afar is None else _in_order([*afar, *here.finish()], notices)


def _ask(
    contact: Contact, stacks_of: Sequence[int] | None, only_once: bool
) -> list[RankStatus] | None:
    """The answers of the hosts that are in time, or None if the coordinator has declined."""
    deadline, answers = time.monotonic() + HOSTS_SECONDS, list[RankStatus]()
    silence = suppress(OSError, ValueError, zlib.error)
    with silence, links.connect(contact.endpoint, contact.secret, HOSTS_SECONDS) as coordinator:

        def receive() -> bytes:
            coordinator.settimeout(max(deadline - time.monotonic(), POLL_SECONDS))
            return links.receive_frame(coordinator)

        question = {"ask": contact.channel, "question": stacks_of, "once": only_once}
        links.send_frame(coordinator, json.dumps(question).encode())
        if (hosts := json.loads(receive())) is None:
            return None
        for _ in range(hosts):
            answers += map(RankStatus.from_json, json.loads(zlib.decompress(receive())))
    return answers


def _in_order(statuses: Iterable[RankStatus], notices: Sequence[Notice]) -> list[RankStatus]:
    """One for each rank of the latest generation, and then any other live worker."""
    known = list({(status.host, status.pid): status for status in statuses}.values())
    generation = max([0, *(s.generation for s in known), *(n.generation for n in notices)])
    current = [notice for notice in notices if notice.generation == generation]
    by_rank = {
        status.rank: status
        for status in sorted(known, key=lambda status: status.state != DEAD)
        if status.generation == generation and status.rank is not None
    }
    sizes = [*(max(s.size or 0, r + 1) for r, s in by_rank.items()), *(n.size for n in current)]
    size = max(filter(None, sizes), default=0)
    roster = next((notice.roster for notice in current if len(notice.roster) == size), ())
    has_formed = any(status.state not in (STARTING, STOPPED, DEAD) for status in by_rank.values())
    answering = {status.host for status in known}

    def missing(rank: int) -> RankStatus:
        host, pid = roster[rank] if roster else (None, None)
        is_lost = has_formed or pid or (host and not answering)
        return RankStatus(rank, UNREACHABLE if is_lost else ABSENT, host, pid)

    others = (each for each in known if each is not by_rank.get(each.rank or 0))
    return [
        *(by_rank.get(rank) or missing(rank) for rank in range(size)),
        *(each._replace(rank=None) for each in others if each.state != DEAD),
    ]
