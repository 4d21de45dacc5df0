"""The ranks that are about to connect: who they are, what they agree on, and how they wait.

Each place in a job has a seat, which only one process of a host can take. The ranks compare their
terms, which all of them must have in common, before they rely on them.
"""

from __future__ import annotations

import errno
import hashlib
import logging
import os
import socket
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Callable, NamedTuple, TypeVar

import hvdbind
from hvdbind.bootstrap import settings, stall_clock
from hvdbind.bootstrap.launch import Launch
from hvdbind.bootstrap.worker_events import read_membership
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.ops import name_ranks

DEFERENCE_SECONDS = 1.0
ASKING_SECONDS = 0.1  # between questions to the launcher

# Each term has the name that a message gives it. Ranks of different versions must be able to read
# each other's terms, so these are plain text and VERSION_TERM never changes.
Terms = Mapping[str, str]

VERSION_TERM = "the version of hvdbind"
UNSTATED: Terms = {VERSION_TERM: "0.1.0 or older"}  # whose ranks state no terms

_log = logging.getLogger("hvdbind")
_Result = TypeVar("_Result")
_held_seats: list[socket.socket] = []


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
        self._started = stall_clock.now()
        self._ask_at = self._started + ASKING_SECONDS
        self._report_at = self._started + self._limits.report

    def defer(self) -> None:
        """Leaves the report to a rank that is waiting already, unless that one stays silent."""
        report = self._limits.report
        self._report_at = stall_clock.now() + report + min(report, DEFERENCE_SECONDS)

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
        now = stall_clock.now()
        message = f"init() has waited {now - self._started:.0f} s for {awaited}."
        if now - self._started > self._limits.shutdown:
            raise HorovodInternalError(f"{message} That is HOROVOD_STALL_SHUTDOWN_TIME_SECONDS.")
        if now > self._report_at and not self.reported:
            self.reported = True
            if claim():
                _log.warning("hvdbind: %s", message)

    def _exited(self) -> set[int]:
        if self._agent and stall_clock.now() > self._ask_at:
            self._ask_at = stall_clock.now() + ASKING_SECONDS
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


def take_seat(token: str, rank: int) -> None:
    """Holds the place of `rank`, as the launcher counts, until this process leaves the job.

    A seat is the name of an abstract Unix socket. Nothing is sent through the socket, and the
    kernel frees the name when the rank dies.
    """
    leave_seat()
    _held_seats.append(seat := socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    try:
        seat.bind(_seat_name(token, rank))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise seat_conflict(rank) from None
        raise


def leave_seat() -> None:
    while _held_seats:
        _held_seats.pop().close()


def is_seat_taken(token: str, rank: int) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(_seat_name(token, rank)) == 0


def seat_conflict(rank: int) -> HorovodInternalError:
    return HorovodInternalError(
        f"Another process is rank {rank} of this job already. If two jobs were started with one "
        "MASTER_PORT, their ranks may have mixed: end both, and give each a port of its own. "
        "Under a launcher, only one process of each rank may call init()."
    )


def _seat_name(token: str, rank: int) -> str:
    return socket_name(f"{token} seat {rank}")


def own_terms(carrier: str) -> Terms:
    """`carrier` is what will move this rank's data: shm, gloo or mpi."""
    return {
        VERSION_TERM: hvdbind.__version__,
        f"the transport that {settings.ENGINE} and {settings.HIERARCHICAL} choose": carrier,
        settings.ELASTIC: str(int(settings.is_elastic())),
        settings.CHECK_FINITE: settings.check_finite(),
        f"whether {settings.STATE_DIR} is set": "yes" if settings.state_dir() else "no",
    }


def check_terms(by_rank: Mapping[int, Terms]) -> None:
    """Raises for the first term on which the ranks differ."""
    for name in dict.fromkeys(
        [VERSION_TERM, *(name for terms in by_rank.values() for name in terms)]
    ):
        holders: dict[str, list[int]] = {}
        for rank, terms in sorted(by_rank.items()):
            holders.setdefault(terms.get(name, "none"), []).append(rank)
        if len(holders) > 1:
            found = "; ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in holders.items())
            raise HorovodInternalError(
                f"The ranks differ in {name}: {found}. Make it the same on all of them."
            )


os.register_at_fork(after_in_child=leave_seat)  # or the seat would stay taken while the child lives
