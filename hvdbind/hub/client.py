"""A rank's connection to the hub."""

from __future__ import annotations

import hmac
import json
import os
import socket
import threading
import weakref
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.launch import HubAddress
from hvdbind.hub.server import LENGTH, NONCE_BYTES, PROOF_BYTES, RECORD, proof, watch_link

QUICK_SECONDS = 2.0  # for a first try of each address, as some may lead nowhere from this host

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class Connection:
    def __init__(
        self, hub: HubAddress, room: str, rank: int, size: int, link_seconds: float
    ) -> None:
        self._socket = _reach(hub, link_seconds)
        self._socket.settimeout(None)
        watch_link(self._socket, link_seconds)
        _sockets.add(self._socket)
        self.own_address: str = self._socket.getsockname()[0]
        self.hub_address: str = self._socket.getpeername()[0]
        self._sending = threading.RLock()
        self.send(json.dumps([room, rank, size]).encode())

    def send(self, body: bytes) -> None:
        with self._sending, suppress(OSError):  # `records` ends then, which tells of it once
            self._socket.sendall(LENGTH.pack(len(body)) + body)

    def records(self) -> Iterator[tuple[int, bytes]]:
        """Everyone's frames with their senders, until the connection ends."""
        decompressor, data = zlib.decompressobj(), bytearray()
        with suppress(OSError):
            while received := self._socket.recv(1 << 16):
                data += decompressor.decompress(received)
                while len(data) >= RECORD.size:
                    sender, length = RECORD.unpack_from(data)
                    if len(data) < (end := RECORD.size + length):
                        break
                    yield sender, bytes(data[RECORD.size : end])
                    del data[:end]

    def hang_up(self) -> None:
        """The hub reads what we sent and then ends `records`. A plain close could lose some."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()


def _reach(hub: HubAddress, link_seconds: float) -> socket.socket:
    problems = {}
    for seconds in (min(QUICK_SECONDS, link_seconds), link_seconds):
        for endpoint in hub.endpoints.split(","):
            try:
                return _connect(endpoint, hub.secret, seconds)
            except OSError as error:
                problems[endpoint] = f"{endpoint} ({error.strerror or error})"
    raise HorovodInternalError(
        f"{socket.gethostname()} cannot reach the job's hub at {' or '.join(problems.values())}. "
        "Check the firewall, or name an interface with --network-interface or HOROVOD_GLOO_IFACE."
    )


def _connect(endpoint: str, secret: str, seconds: float) -> socket.socket:
    address, _, port = endpoint.rpartition(":")
    with ExitStack() as on_failure:
        hub = on_failure.enter_context(socket.create_connection((address, int(port)), seconds))
        ours = os.urandom(NONCE_BYTES)
        nonces = _receive(hub, NONCE_BYTES) + ours
        hub.sendall(ours + proof(secret, b"rank", nonces))
        if not hmac.compare_digest(_receive(hub, PROOF_BYTES), proof(secret, b"hub", nonces)):
            raise ConnectionError("it does not share this job's secret")
        on_failure.pop_all()
    return hub


def _receive(hub: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count and (more := hub.recv(count - len(data))):
        data += more
    return data


def _disown() -> None:
    """A forked child that kept the connection open would hide its parent's death."""
    for inherited in _sockets:
        inherited.close()


os.register_at_fork(after_in_child=_disown)
