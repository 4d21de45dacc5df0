"""How the ranks of one host compare their terms, and come to share a file that has no name.

The first rank makes it and hands its descriptor to the others over an abstract Unix socket. Both
ends check that the other is the same user. Neither file nor socket can outlive the job, and no
MPI, server or network port is needed.
"""

from __future__ import annotations

import json
import os
import selectors
import socket
import tempfile
import time
from contextlib import ExitStack, suppress
from typing import IO, Any

from hvdbind import _native
from hvdbind.bootstrap import settings
from hvdbind.bootstrap.group import (
    UNSTATED,
    Group,
    InitStallCheck,
    Terms,
    check_terms,
    failed_on,
    socket_name,
)
from hvdbind.bootstrap.host import usable_cores
from hvdbind.bootstrap.worker_events import Peer
from hvdbind.contract.errors import HorovodInternalError

POLL_SECONDS = 0.05
MESSAGE_BYTES = 64 << 10
_REPORTED, _GO = b"reported", b"go"  # any other word from the first rank is its error

FOLDER = "/dev/shm"
SPIN_SECONDS = 200e-6  # a few times the cost of sleeping and being woken
THROTTLED_SPIN_SECONDS = 20e-6


def connect(group: Group, terms: Terms) -> _native.Arena:
    if not group.one_host:
        raise HorovodInternalError(
            "The shm engine spans one host, and this job has several. Leave the engine at auto."
        )
    check_room(group.size)
    if group.size == 1:
        return open_arena(create_file(1), 0, 1)
    arena = _Rendezvous(group, terms, wants_memory=True).meet()
    assert arena
    return arena


def compare_terms(group: Group, terms: Terms) -> None:
    """For ranks of one host that will use a network, and would miss one that waits here."""
    if group.size > 1:
        _Rendezvous(group, terms, wants_memory=False).meet()


class _Rendezvous:
    """A peer gets the first rank's terms and the file, maps it, and gives its own rank and terms.

    Once all have, all are told. If one gives up, all do, so that they can try again together.
    """

    def __init__(self, group: Group, terms: Terms, wants_memory: bool) -> None:
        self._group, self._terms, self._wants_memory = group, terms, wants_memory
        self._stall_check = InitStallCheck(group)
        self._arena: _native.Arena | None = None
        self._arrived: dict[socket.socket, int] = {}  # with their ranks

    def meet(self) -> _native.Arena | None:
        try:
            self._follow() if self._group.rank else self._host()
        except BaseException:
            if self._arena:
                self._arena.leave()
            raise
        return self._arena

    def _host(self) -> None:
        with ExitStack() as connections:
            try:
                check_terms(self._gather(connections))
            except HorovodInternalError as error:
                self._tell_all(str(error).encode())
                raise
            self._tell_all(_GO)

    def _gather(self, connections: ExitStack) -> dict[int, Terms]:
        """Returns every rank's terms, by the launcher's count."""
        group = self._group
        stated = {0: self._terms}
        files = [create_file(group.size)] if self._wants_memory else []
        if files:
            self._arena = open_arena(files[0], 0, group.size)
        with _new_socket() as listener, selectors.DefaultSelector() as selector:
            listener.bind(socket_name(group.token))
            listener.listen(group.size)
            selector.register(listener, selectors.EVENT_READ)
            told: set[socket.socket] = set()
            while missing := [rank for rank in range(group.size) if rank not in stated]:
                self._stall_check.check_on(missing)
                for peer in self._arrived.keys() - told if self._stall_check.reported else ():
                    told.add(peer)
                    _send(peer, _REPORTED)
                ready: list[Any] = [key.fileobj for key, _ in selector.select(POLL_SECONDS)]
                # A peer that has given up goes first, as its next attempt may be waiting already.
                for peer in (each for each in ready if each is not listener):
                    if message := _receive(peer)[0]:
                        rank, terms = _read_answer(message)
                        self._arrived[peer], stated[rank] = rank, terms
                    elif peer in self._arrived:
                        raise failed_on(group.launched[self._arrived[peer]])
                    else:
                        selector.unregister(peer)
                if listener in ready:
                    with suppress(socket.timeout, ConnectionError, PermissionError):
                        peer = connections.enter_context(listener.accept()[0])
                        Peer.of(peer)
                        socket.send_fds(peer, [json.dumps(self._terms).encode()], files)
                        selector.register(peer, selectors.EVENT_READ)
        return {group.launched[rank]: terms for rank, terms in stated.items()}

    def _tell_all(self, message: bytes) -> None:
        for peer in self._arrived:
            _send(peer, message)

    def _follow(self) -> None:
        while True:
            with _new_socket() as host:
                if not host.connect_ex(socket_name(self._group.token)) and self._enter(host):
                    verdict = self._hear(host)[0]
                    break
            self._stall_check.check_on([0])
            time.sleep(POLL_SECONDS / 10)
        if verdict != _GO:
            raise failed_on(self._group.launched[0], verdict.decode())

    def _enter(self, host: socket.socket) -> bool:
        """False if the first rank hangs up at once, as it does when it gives up an attempt."""
        group = self._group
        try:
            Peer.of(host)
        except PermissionError as error:
            raise HorovodInternalError(str(error)) from None
        self._stall_check.defer()  # the host knows who is really missing
        greeting, files = self._hear(host)
        if not greeting:
            return False
        theirs = json.loads(greeting) if greeting.startswith(b"{") else UNSTATED
        for fd in files:
            if theirs == self._terms:
                self._arena = open_arena(fd, group.rank, group.size)
            else:
                os.close(fd)
        if theirs is UNSTATED:  # then it will not make the comparison
            check_terms({group.launched[0]: theirs, group.launched[group.rank]: self._terms})
        _send(host, json.dumps([group.rank, self._terms]).encode())
        return True

    def _hear(self, host: socket.socket) -> tuple[bytes, list[int]]:
        while True:
            try:
                message, files = _receive(host)
            except socket.timeout:
                self._stall_check.check_on([0], sure=False)
                continue
            if message != _REPORTED:
                return message, files
            self._stall_check.reported = True


def _new_socket() -> socket.socket:
    endpoint = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    endpoint.settimeout(POLL_SECONDS)
    return endpoint


def _read_answer(message: bytes) -> tuple[int, Terms]:
    rank, terms = (int(message), UNSTATED) if message.isdigit() else json.loads(message)
    return rank, terms


def _send(peer: socket.socket, message: bytes) -> None:
    with suppress(
        ConnectionError
    ):  # the next read tells of a peer that has gone, or the engine does
        peer.send(message, socket.MSG_NOSIGNAL)


def _receive(peer: socket.socket) -> tuple[bytes, list[int]]:
    """A message and its descriptors. It is empty if the peer has hung up."""
    with suppress(ConnectionError):
        return socket.recv_fds(peer, MESSAGE_BYTES, 1)[:2]
    return b"", []


def check_room(size: int) -> None:
    if size > _native.MOST_RANKS_ON_A_HOST:
        raise HorovodInternalError(
            f"One host has {size} ranks, and its shared memory takes at most "
            f"{_native.MOST_RANKS_ON_A_HOST}. Spread them over more hosts, or set "
            f"{settings.ENGINE} to gloo or mpi and {settings.HIERARCHICAL} to 0."
        )


def create_file(size: int) -> int:
    """Where FOLDER is full, read-only or missing, the file belongs to no file system."""
    nbytes = _native.arena_bytes(size)
    try:
        return _reserve(tempfile.TemporaryFile(dir=FOLDER), nbytes)
    except OSError as error:
        with suppress(OSError):
            return _reserve(open(_native.memory_file(), "r+b"), nbytes)
        raise HorovodInternalError(
            f"Cannot reserve {nbytes / 2**20:.1f} MiB in {FOLDER} for {size} ranks: "
            f"{error.strerror}. Free some space there or enlarge it (Docker: --shm-size)."
        ) from error


def _reserve(file: IO[bytes], nbytes: int) -> int:
    with file:
        os.fchmod(file.fileno(), 0o600)
        os.posix_fallocate(file.fileno(), 0, nbytes)  # running out later would be a SIGBUS
        return os.dup(file.fileno())


def open_arena(fd: int, rank: int, size: int) -> _native.Arena:
    os.set_inheritable(fd, False)
    cores = usable_cores()
    crowded = size > cores
    # Under a CPU quota a rank that yields keeps its core, and uses up its peers' time.
    throttled = crowded and cores < len(os.sched_getaffinity(0))
    spin_seconds = THROTTLED_SPIN_SECONDS if throttled else SPIN_SECONDS
    return _native.Arena(fd, rank, size, crowded, spin_seconds)
