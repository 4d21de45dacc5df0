"""How the ranks of one host come to share a file that has no name.

The first rank makes it and hands its descriptor to the others over an abstract Unix socket. Both
ends check that the other is the same user. Neither file nor socket can outlive the job.
"""

from __future__ import annotations

import hashlib
import os
import socket
import struct
import tempfile
import time
from contextlib import ExitStack, suppress

from hvdbind import _native
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.transports.party import Party, Patience
from hvdbind.transports.shm.transport import SharedMemory

FOLDER = "/dev/shm"
POLL_SECONDS = 0.05


def connect(party: Party) -> SharedMemory:
    if not party.one_host:
        raise HorovodInternalError(
            "The shm engine spans one host, and this job has several. Leave the engine at auto."
        )
    if party.size == 1:
        return SharedMemory(_take_seat(_create_file(1, tempfile.gettempdir()), 0, 1))
    meeting = _Meeting(party)
    return SharedMemory(meeting.host() if party.rank == 0 else meeting.attend())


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

    def __init__(self, party: Party) -> None:
        self._members = party.launched
        self._rank = party.rank
        self._check_on = Patience(party).check_on
        self._address = f"\0hvdbind-{hashlib.sha256(party.token.encode()).hexdigest()[:32]}"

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
                self._check_on([0], sure=False)  # the host knows who is really missing
                continue
            if not message:
                raise ConnectionResetError
            return fds


def _receive(guest: socket.socket) -> bytes | None:
    """What a guest says: nothing if it hung up, None if it has yet to speak."""
    try:
        return guest.recv(16)
    except socket.timeout:
        return None
    except ConnectionError:
        return b""
