"""The ranks that are about to connect, and how one of them waits for the others."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hvdbind.contract import settings
from hvdbind.contract.errors import HorovodInternalError, name_ranks
from hvdbind.contract.launch import Launch
from hvdbind.contract.ledger import read_notice

_log = logging.getLogger("hvdbind")
_meetings_held: Counter[object] = Counter()  # so that a second init() meets afresh


class Party(NamedTuple):
    rank: int
    launched: tuple[int, ...]  # each member's rank as the launcher counts
    token: str  # the same on all members, and in no other meeting
    one_host: bool
    folder: str | None = None  # hvdrun's

    @property
    def size(self) -> int:
        return len(self.launched)


def launched_party(launch: Launch, ranks: Sequence[int] | None) -> Party:
    """The launched processes, or just those in `ranks`, numbered in that order."""
    if launch.rank is None or launch.size is None or (launch.size > 1 and launch.job is None):
        raise HorovodInternalError(
            f"{launch.launcher} started {launch.size or 'several'} ranks, and hvdbind's own engine "
            "cannot connect them. Start the job with `hvdrun -np N`, which takes the same options."
        )
    members = choose_members(launch.rank, launch.size, ranks)
    occasion = launch.job, launch.generation, members
    _meetings_held[occasion] += 1
    token = repr((occasion, _meetings_held[occasion]))
    one_host = launch.size in (1, launch.local_size)
    return Party(members.index(launch.rank), members, token, one_host, launch.folder)


def choose_members(rank: int, size: int, ranks: Sequence[int] | None) -> tuple[int, ...]:
    if ranks and (rank not in ranks or max(ranks) >= size):
        raise ValueError(
            f"comm must list ranks below {size}, this one ({rank}) among them, "
            f"but it is {list(ranks)}. Ranks outside it should not call init()."
        )
    return tuple(ranks or range(size))


class Patience:
    def __init__(self, party: Party) -> None:
        self._launched = party.launched
        self._folder = party.folder
        self._limits = settings.stall_limits()
        self._started = time.monotonic()
        self._reported = False

    def check_on(self, missing: Iterable[int], sure: bool = True, report: bool = True) -> None:
        """Raises if they will never come. Not `sure` means that they may be waiting for others."""
        awaited = {self._launched[rank] for rank in missing}
        if sure and self._folder and (exited := awaited & read_notice(self._folder).exited_ranks()):
            raise HorovodInternalError(
                f"{name_ranks(exited)} exited without calling init(). Every rank must call it."
            )
        waited = time.monotonic() - self._started
        message = f"init() has waited {waited:.0f} s for {name_ranks(awaited)}."
        if waited > self._limits.shutdown:
            raise HorovodInternalError(f"{message} That is HOROVOD_STALL_SHUTDOWN_TIME_SECONDS.")
        if sure and report and waited > self._limits.report and not self._reported:
            self._reported = True
            _log.warning("hvdbind: %s", message)
