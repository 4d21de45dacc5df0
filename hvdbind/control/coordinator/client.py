"""A rank's connection to the coordinator."""

from __future__ import annotations

import json
import socket
import threading
import zlib
from collections.abc import Iterator
from contextlib import suppress

from hvdbind.bootstrap.interfaces import interfaces, is_loopback
from hvdbind.bootstrap.launch import CoordinatorAddress
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.control import links
from hvdbind.control.coordinator.server import CREDIT_BYTES, NOBODY, RECORD, WINDOW_BYTES

ENDED = "The coordinator has ended: it was killed, or it crashed and its error is above."
QUICK_SECONDS = 2.0  # for a first try of each address, as some may lead nowhere from this host


class Connection:
    def __init__(
        self, coordinator: CoordinatorAddress, job: str, rank: int, size: int, link_seconds: float
    ) -> None:
        self._socket = _reach(coordinator, link_seconds)
        self._socket.settimeout(None)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * WINDOW_BYTES)
        links.watch_link(self._socket, link_seconds)
        self.link_failed = False  # as opposed to the coordinator's end of it being closed
        self.own_address: str = self._socket.getsockname()[0]
        self.coordinator_address: str = self._socket.getpeername()[0]
        self._sending = threading.RLock()
        self.send(json.dumps([job, rank, size]).encode())

    def send(self, body: bytes) -> None:
        try:
            with self._sending:
                links.send_frame(self._socket, body)
        except OSError as error:  # `records` ends then, which tells of it once
            self._note(error)

    def _note(self, error: OSError) -> None:
        self.link_failed |= not isinstance(error, ConnectionError)

    def records(self) -> Iterator[tuple[int, bytes]]:
        """Everyone's frames with their senders, until the connection ends."""
        decompressor, data = zlib.decompressobj(), bytearray()
        for received in self._stream():
            data += decompressor.decompress(received)
            while len(data) >= RECORD.size:
                sender, length = RECORD.unpack_from(data)
                if len(data) < (end := RECORD.size + length):
                    break
                if sender != NOBODY:
                    yield sender, bytes(data[RECORD.size : end])
                del data[:end]

    def _stream(self) -> Iterator[bytes]:
        uncredited = 0
        try:
            while received := self._socket.recv(WINDOW_BYTES):
                yield received
                credits, uncredited = divmod(uncredited + len(received), CREDIT_BYTES)
                for _ in range(credits):
                    self.send(b"")
        except OSError as error:
            self._note(error)

    def hang_up(self) -> None:
        """The coordinator reads what we sent and then ends `records`. Closing could lose some."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        links.close(self._socket)


def _reach(coordinator: CoordinatorAddress, link_seconds: float) -> socket.socket:
    problems: dict[str, OSError] = {}
    for seconds in (min(QUICK_SECONDS, link_seconds), link_seconds):
        for endpoint in coordinator.endpoints.split(","):
            try:
                return links.connect(endpoint, coordinator.secret, seconds)
            except OSError as error:
                problems[endpoint] = error
    tried = " or ".join(f"{at} ({error.strerror or error})" for at, error in problems.items())
    raise HorovodInternalError(
        f"{socket.gethostname()} cannot reach the job's coordinator at {tried}. "
        f"{_explain(problems)}"
    )


def _explain(problems: dict[str, OSError]) -> str:
    if any(isinstance(error, links.NoAnswer) for error in problems.values()):
        return "The coordinator is stopped or overloaded. Let it continue, or start the job again."
    failed = {links.split_endpoint(at)[0]: error for at, error in problems.items()}
    refused = {at for at, error in failed.items() if isinstance(error, ConnectionRefusedError)}
    if any(map(is_loopback, refused)):
        return (
            f"{ENDED} If it is on another host, it listens only on loopback there: give that host "
            "an address, and name its interface with --network-interface or HOROVOD_GLOO_IFACE."
        )
    ours = {address for address in interfaces().values() if not is_loopback(address)}
    if refused & ours:
        return ENDED
    if ours and {":" in at for at in ours}.isdisjoint(":" in at for at in failed):
        return (
            "One of the two hosts uses IPv4, and the other has only IPv6. Name interfaces of one "
            "kind with --network-interface or HOROVOD_GLOO_IFACE."
        )
    advice = "the firewall, or name an interface with --network-interface or HOROVOD_GLOO_IFACE."
    return f"{ENDED} If it still runs, check {advice}" if refused else f"Check {advice}"
