"""Reads what a rank's engine has done of late. csrc/engine/history.h describes the layout."""

from __future__ import annotations

import struct
import time
from typing import NamedTuple

from hvdbind._native import KINDS
from hvdbind.contract.ops import CHANGE_SETS, JOIN
from hvdbind.status.board import HISTORY_BYTES, Slot

RECENT_SECONDS = 60  # over which the rates are taken, unless the history is shorter
LAST_OPS = 3
IN_FLIGHT, DONE, FAILED = range(3)

_HEADER = struct.Struct("QQdd96x")
_ENTRY = struct.Struct("QddIIBB?B32s60s")
_OUTCOME_AT = 33
_CAPACITY = (HISTORY_BYTES - _HEADER.size) // _ENTRY.size


class _Entry(NamedTuple):
    sequence: int
    submitted: float
    waited: float
    steps: int
    plan: int
    kind: int
    outcome: int
    is_named: bool
    name_bytes: int
    summary: bytes
    name: bytes

    def title(self) -> str:
        if (self.sequence, KINDS[self.kind]) == (1, CHANGE_SETS):
            return "init()"
        name = self.name[: self.name_bytes].decode(errors="replace")
        name += "..." * (self.name_bytes > len(self.name))
        return f"{KINDS[self.kind]} {name!r}" if name else KINDS[self.kind]


class Unsettled(NamedTuple):
    """An op that is in flight or has failed. All others have met their like on every member."""

    title: str
    tensors: str
    plan: int  # equal on ranks that have given it the same arguments


class Activity(NamedTuple):
    is_waiting: bool
    has_joined: bool
    has_failed: bool  # in any of these ops
    quiet_seconds: float  # since the last op
    steps_per_second: float | None  # unless no optimizer has taken a step
    waiting_share: float
    last_ops: list[str]  # the newest comes last
    first_unsettled: Unsettled | None


def read_activity(slot: Slot) -> Activity | None:
    """None if there has been no op."""
    page, now = slot.history(HISTORY_BYTES), time.monotonic()
    last, steps, waited, waiting_since = _HEADER.unpack_from(page)
    newest, *_ = _HEADER.unpack(slot.history(_HEADER.size))
    # An engine that laps its history while that is read is in no trouble, so less of it will do.
    count = min(last, max(LAST_OPS, _CAPACITY - 1 - (newest - last)))
    if not count:
        return None
    turn = _HEADER.size + (last + 1) % _CAPACITY * _ENTRY.size
    ordered = (page[turn:] + page[_HEADER.size : turn])[-count * _ENTRY.size :]

    def entry(index: int) -> _Entry:
        return _Entry(*_ENTRY.unpack_from(ordered, index * _ENTRY.size))

    outcomes, latest = ordered[_OUTCOME_AT :: _ENTRY.size], entry(count - 1)
    settled = count - len(outcomes.lstrip(bytes([DONE])))
    first = entry(settled) if settled < count else None
    recent = (each for each in map(entry, range(count)) if now - each.submitted < RECENT_SECONDS)
    rate, share = 0.0, float(bool(waiting_since))
    if (base := next(recent, None)) and (seconds := now - base.submitted) > 0:
        waited += now - waiting_since if waiting_since else 0
        rate = (steps - base.steps) % 2**32 / seconds
        share = min(max((waited - base.waited) / seconds, 0), 1)
    return Activity(
        is_waiting=bool(waiting_since),
        has_joined=(KINDS[latest.kind], latest.outcome) == (JOIN, IN_FLIGHT),
        has_failed=FAILED in outcomes,
        quiet_seconds=now - latest.submitted,
        steps_per_second=rate if steps else None,
        waiting_share=share,
        last_ops=[entry(index).title() for index in range(count)[-LAST_OPS:]],
        first_unsettled=first and Unsettled(first.title(), _text(first.summary), first.plan),
    )


def _text(padded: bytes) -> str:
    return padded.rstrip(b"\0").decode(errors="replace")
