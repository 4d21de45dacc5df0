"""A rank's connection to the coordinator, and the values that ranks publish and read through it."""

from __future__ import annotations

import json
import marshal
import socket
import threading
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Callable

from hvdbind.bootstrap.host import interfaces, is_loopback
from hvdbind.bootstrap.launch import CoordinatorAddress
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.control import links
from hvdbind.control.coordinator import CREDIT_BYTES, NOBODY, RECORD, WINDOW_BYTES

ENDED = "The coordinator has ended: it was killed, or it crashed and its error is above."
QUICK_SECONDS = 2.0  # for a first try of each address, as some may lead nowhere from this host

CLOSING_SECONDS = 1.0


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
        self.endpoint = links.endpoint(self._socket.getpeername())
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
        f"{_explain_unreached(problems)}"
    )


def _explain_unreached(problems: dict[str, OSError]) -> str:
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


class Store:
    """Values that any rank may publish and every rank reads."""

    def __init__(self, connection: Connection) -> None:
        self.entries: dict[str, Any] = {}
        self.gone: list[int] = []  # in order of going
        self.on_entry: Callable[[int, str], None] = lambda sender, key: None
        self.on_departure: Callable[[int], None] = lambda rank: None
        self.failure: str | None = None
        self._connection = connection
        self._news = threading.Condition()
        self._thread = threading.Thread(
            target=self._listen, name="hvdbind coordinator", daemon=True
        )
        self._thread.start()

    def _listen(self) -> None:
        for sender, body in self._connection.records():
            if body:
                key, value = marshal.loads(body)
                self.entries[key] = value
                self.on_entry(sender, key)
            else:
                self.gone.append(sender)
                self.on_departure(sender)
            self._wake()
        self.failure = self.failure or self._explain_loss()
        self._wake()

    def _explain_loss(self) -> str:
        address = self._connection.coordinator_address
        cause = links.DEAD_LINK if self._connection.link_failed else ENDED
        return f"the connection to the job's coordinator at {address} is lost. {cause}"

    def _wake(self) -> None:
        with self._news:
            self._news.notify_all()

    def check(self) -> None:
        if self.failure:
            raise HorovodInternalError(self.failure)

    def publish(self, key: str, value: Any) -> None:
        self._connection.send(marshal.dumps((key, value), 2))

    def wait_for(self, condition: Callable[[], object], timeout: float) -> bool:
        with self._news:
            return bool(self._news.wait_for(lambda: self.failure or condition(), timeout))

    def close(self) -> None:
        self.failure = self.failure or "Horovod has been shut down."
        self._connection.hang_up()
        self._thread.join(CLOSING_SECONDS)
        self._connection.close()
        self._thread.join()
