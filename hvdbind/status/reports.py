"""What a rank adds to its own messages from a survey of its job."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from contextlib import closing, suppress

from hvdbind.bootstrap.launch import Launch
from hvdbind.bootstrap.worker_events import DISAGREES, tell_launcher
from hvdbind.status import posting
from hvdbind.status.board import Boards
from hvdbind.status.history import read_activity
from hvdbind.status.survey import RankStatus, survey_job
from hvdbind.status.verdict import disagreement, with_stacks

MOST_RANKS = 4  # that the report of a stall locates
LINGER_SECONDS = 0.3


def _survey(stacks_of: Sequence[int], only_once: bool = False) -> list[RankStatus]:
    with closing(Boards()) as boards, suppress(OSError):
        if posting.own:
            return survey_job(boards, posting.own.notice.job, stacks_of, only_once)
    return []


def locate(ranks: Sequence[int]) -> str:
    """The host, the pid and the stack of the first few of those ranks."""
    chosen = ranks[:MOST_RANKS]
    return with_stacks([each for each in _survey(chosen) if each.rank in chosen]) if chosen else ""


def explain_failure(launch: Launch) -> None:
    """For a rank that is about to end with an exception. If an op has failed, one rank says why."""
    own = posting.own
    activity = own and own.notice.has_history and read_activity(own.slot)
    if not (own and activity and activity.has_failed):
        return
    is_first = own.slot.claim(f"{own.notice.job} {own.notice.generation}")
    if not (statuses := _survey((), only_once=True) if is_first else []):
        if not launch.agent:  # or its launcher might kill the rank that is still looking
            time.sleep(LINGER_SECONDS)
    elif (text := disagreement(statuses)) and launch.agent:
        tell_launcher(launch, DISAGREES, text)
    elif text:
        print(f"hvdbind: {text}", file=sys.stderr, flush=True)
