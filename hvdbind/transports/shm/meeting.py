"""How the ranks of one host come to share a file that has no name.

The first rank makes it and hands its descriptor to the others over an abstract Unix socket. Both
ends check that the other is the same user. Neither file nor socket can outlive the job.
"""

from __future__ import annotations

import hashlib
import logging
import os
import socket
import struct
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress

from hvdbind import _native
from hvdbind.contract import settings
from hvdbind.contract.engine import Place
from hvdbind.contract.errors import HorovodInternalError, name_ranks
from hvdbind.contract.launch import Launch
from hvdbind.contract.ledger import Ledger
from hvdbind.transports.shm.transport import SharedMemory

FOLDER = "/dev/shm"
POLL_SECONDS = 0.05

_log = logging.getLogger("hvdbind")
_meetings_held: Counter[tuple[int, ...]] = Counter()  # so that a second init() meets afresh


def connect(launch: Launch, ranks: Sequence[int] | None) -> tuple[SharedMemory, Place]:
    one_host = launch.job is not None and launch.local_size == launch.size
    if launch.rank is None or launch.size is None or not (launch.size == 1 or one_host):
        raise HorovodInternalError(
            f"{launch.launcher} started {launch.size or 'several'} ranks, and hvdbind's own engine "
            "cannot connect them. On one host, start the job with `hvdrun -np N`; "
            "across hosts, install Horovod."
        )
    members = tuple(ranks or range(launch.size))
    rank, size = members.index(launch.rank), len(members)
    if size == 1:
        arena = _take_seat(_create_file(size, tempfile.gettempdir()), rank, size)
    else:
        meeting = _Meeting(launch, members, rank)
        arena = meeting.host() if rank == 0 else meeting.attend()
    return SharedMemory(arena), Place(rank, size, rank, size)


def _create_file(size: int, folder: str) -> int:
    nbytes = _native.arena_bytes(size)
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, nbytes)  # running out later would be a SIGBUS
            return os.dup(file.fileno())
    except OSError as error:
        raise HorovodInternalError(
            f"Cannot reserve {nbytes / 2**20:.1f} MiB in {folder} for {size} ranks: "
            f"{error.strerror}. Free some space there or enlarge it (Docker: --shm-size)."
        ) from error


def _take_seat(fd: int, rank: int, size: int) -> _native.Arena:
    os.set_inheritable(fd, False)
    return _native.Arena(fd, rank, size, size > len(os.sched_getaffinity(0)))


def _is_our_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    _, user, _ = struct.unpack("iII", credentials)
    return bool(user == os.geteuid())


def _new_socket() -> socket.socket:
    endpoint = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    endpoint.settimeout(POLL_SECONDS)
    return endpoint


class _Meeting:
    """A guest gets the file, takes its seat and gives its rank. With all seated, all are told."""

    def __init__(self, launch: Launch, members: tuple[int, ...], rank: int) -> None:
        self._members = members
        self._rank = rank
        self._ledger = Ledger(launch.folder) if launch.folder else None
        self._limits = settings.stall_limits()
        self._started = time.monotonic()
        self._reported = False
        _meetings_held[members] += 1
        identity = repr((launch.job, members, _meetings_held[members])).encode()
        self._address = f"\0hvdbind-{hashlib.sha256(identity).hexdigest()[:32]}"

    def host(self) -> _native.Arena:
        size = len(self._members)
        with ExitStack() as stack:
            door = stack.enter_context(_new_socket())
            door.bind(self._address)
            door.listen(size)
            fd = _create_file(size, FOLDER)
            arena = _take_seat(fd, 0, size)
            entering: list[socket.socket] = []
            seated: dict[int, socket.socket] = {}
            while missing := [rank for rank in range(1, size) if rank not in seated]:
                self._check_on(missing)
                with suppress(socket.timeout, ConnectionError):
                    guest = stack.enter_context(door.accept()[0])
                    if _is_our_user(guest):
                        guest.settimeout(POLL_SECONDS)
                        socket.send_fds(guest, [b"file"], [fd])
                        entering.append(guest)
                for guest in entering.copy():
                    if (answer := _receive(guest)) is not None:
                        entering.remove(guest)
                        if answer.isdigit():
                            seated[int(answer)] = guest
            for guest in seated.values():
                with suppress(ConnectionError):  # the engine notices a rank that died just now
                    guest.send(b"go")
        return arena

    def attend(self) -> _native.Arena:
        with _new_socket() as host:
            while host.connect_ex(self._address):
                self._check_on([0])
                time.sleep(POLL_SECONDS / 10)
            if not _is_our_user(host):
                raise HorovodInternalError("Another user's process holds this job's socket.")
            try:
                (fd,) = self._hear(host)
                arena = _take_seat(fd, self._rank, len(self._members))
                host.send(b"%d" % self._rank)
                self._hear(host)
            except ConnectionError:
                raise HorovodInternalError(
                    f"init() failed on rank {self._members[0]}, whose message gives the cause."
                ) from None
        return arena

    def _hear(self, host: socket.socket) -> list[int]:
        while True:
            try:
                message, fds, _, _ = socket.recv_fds(host, 16, 1)
            except socket.timeout:
                self._check_on([0], report=False)  # the host knows who is really missing
                continue
            if not message:
                raise ConnectionResetError
            return fds

    def _check_on(self, missing: Iterable[int], report: bool = True) -> None:
        awaited = {self._members[rank] for rank in missing}
        if report and self._ledger and (exited := awaited & self._ledger.exited()):
            raise HorovodInternalError(
                f"{name_ranks(exited)} exited without calling init(). Every rank must call it."
            )
        waited = time.monotonic() - self._started
        message = f"init() has waited {waited:.0f} s for {name_ranks(awaited)}."
        if waited > self._limits.shutdown:
            raise HorovodInternalError(f"{message} That is HOROVOD_STALL_SHUTDOWN_TIME_SECONDS.")
        if report and waited > self._limits.report and not self._reported:
            self._reported = True
            _log.warning("hvdbind: %s", message)


def _receive(guest: socket.socket) -> bytes | None:
    """What a guest says: nothing if it hung up, None if it has yet to speak."""
    try:
        return guest.recv(16)
    except socket.timeout:
        return None
    except ConnectionError:
        return b""
