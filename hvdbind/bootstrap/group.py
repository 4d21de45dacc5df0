"""The ranks that are about to connect, and how one of them waits for the others."""

from __future__ import annotations

import hashlib
import logging
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Callable, NamedTuple, TypeVar

from hvdbind.bootstrap import settings
from hvdbind.bootstrap.launch import Launch
from hvdbind.bootstrap.worker_events import read_membership
from hvdbind.contract.errors import HorovodInternalError, name_ranks

DEFERENCE_SECONDS = 1.0
ASKING_SECONDS = 0.1  # between questions to the launcher

_log = logging.getLogger("hvdbind")
_Result = TypeVar("_Result")


class NoTransport(HorovodInternalError):
    """Nothing that is installed can connect this launcher's ranks, though Horovod might."""


class Group(NamedTuple):
    rank: int
    launched: tuple[int, ...]  # each member's rank as the launcher counts
    token: str  # the same on all members, and in no other job
    one_host: bool
    agent: str | None = None  # the address of hvdrun's on this host

    @property
    def size(self) -> int:
        return len(self.launched)


def launched_group(launch: Launch, ranks: Sequence[int] | None) -> Group:
    """The launched processes, or just those in `ranks`, numbered in that order."""
    if launch.rank is None or launch.size is None or (launch.size > 1 and launch.job is None):
        raise NoTransport(
            f"{launch.launcher} started {launch.size or 'several'} ranks, and hvdbind's own engine "
            "cannot connect them. Start the job with `hvdrun -np N`, which takes the same options."
        )
    members = choose_members(launch.rank, launch.size, ranks)
    # It does not count the calls of init(), as one rank may have needed more than another. It keeps
    # this form in every version, so that ranks of two versions meet and can say so.
    token = repr(((launch.job, launch.generation, members), 1))
    one_host = launch.size in (1, launch.local_size)
    return Group(members.index(launch.rank), members, token, one_host, launch.agent)


def choose_members(rank: int, size: int, ranks: Sequence[int] | None) -> tuple[int, ...]:
    if ranks and (rank not in ranks or max(ranks) >= size):
        raise ValueError(
            f"comm must list ranks below {size}, this one ({rank}) among them, "
            f"but it is {list(ranks)}. Ranks outside it should not call init()."
        )
    return tuple(ranks or range(size))


def socket_name(token: str) -> str:
    """That of an abstract Unix socket, which needs no file."""
    return f"\0hvdbind-{hashlib.sha256(token.encode()).hexdigest()[:32]}"


def failed_on(rank: int, cause: str = "") -> HorovodInternalError:
    ending = f": {cause}" if cause else ", whose message gives the cause."
    return HorovodInternalError(f"init() failed on rank {rank}{ending}")


def in_thread(call: Callable[[], _Result], name: str) -> Future[_Result]:
    """Runs a library's call that nothing can interrupt, in a thread that can be left behind."""
    outcome: Future[_Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name=f"hvdbind {name}", daemon=True).start()
    return outcome


class InitStallCheck:
    """Applies the stall limits to a wait in `init()`."""

    def __init__(self, group: Group | None = None) -> None:
        """Without a `group`, only `check_limits` has a use."""
        self.reported = False  # by this rank, or by one that has said so
        self._launched = group.launched if group else ()
        self._agent = group.agent if group else None
        self._limits = settings.stall_limits()
        self._started = time.monotonic()
        self._ask_at = self._started + ASKING_SECONDS
        self._report_at = self._started + self._limits.report

    def defer(self) -> None:
        """Leaves the report to a rank that is waiting already, unless that one stays silent."""
        report = self._limits.report
        self._report_at = time.monotonic() + report + min(report, DEFERENCE_SECONDS)

    def check_on(
        self, missing: Iterable[int], sure: bool = True, claim: Callable[[], bool] = lambda: True
    ) -> None:
        """Raises if they will never come. Not `sure` means that they may be waiting for others.

        `claim` is called once, when a report is due, and says whether this rank makes it.
        """
        awaited = {self._launched[rank] for rank in missing}
        if sure and (exited := awaited & self._exited()):
            raise HorovodInternalError(
                f"{name_ranks(exited)} exited without calling init(), or after it had failed. "
                "Every rank must call it."
            )
        self.check_limits(name_ranks(awaited), claim)

    def check_limits(self, awaited: str, claim: Callable[[], bool] = lambda: True) -> None:
        now = time.monotonic()
        message = f"init() has waited {now - self._started:.0f} s for {awaited}."
        if now - self._started > self._limits.shutdown:
            raise HorovodInternalError(f"{message} That is HOROVOD_STALL_SHUTDOWN_TIME_SECONDS.")
        if now > self._report_at and not self.reported:
            self.reported = True
            if claim():
                _log.warning("hvdbind: %s", message)

    def _exited(self) -> set[int]:
        if self._agent and time.monotonic() > self._ask_at:
            self._ask_at = time.monotonic() + ASKING_SECONDS
            with suppress(OSError):  # without the launcher's word, the stall limits still apply
                return read_membership(self._agent).exited_ranks()
        return set()


@contextmanager
def reporting_delay(where: str) -> Iterator[None]:
    """For a wait inside a library that does not say whom it is waiting for."""
    seconds = min(settings.stall_limits().report, threading.TIMEOUT_MAX)
    message = f"hvdbind: init() has waited {seconds:g} s {where}. Every rank must call it."
    timer = threading.Timer(seconds, _log.warning, [message])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
