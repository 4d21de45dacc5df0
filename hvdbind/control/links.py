"""The TCP connections of control: both ends prove the job's secret, and then exchange frames."""

from __future__ import annotations

import hmac
import os
import socket
import struct
import weakref
from contextlib import ExitStack, suppress
from typing import Any

NONCE_BYTES = PROOF_BYTES = 32
HANDSHAKE_SECONDS = 10
LENGTH = struct.Struct("!I")
DEAD_LINK = "Its host is down, or the link was dead for longer than HOROVOD_GLOO_TIMEOUT_SECONDS."

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class NoAnswer(OSError):
    """The peer's kernel took the connection, and the peer said nothing."""


def proof(secret: str, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret.encode(), role + nonces, "sha256")


def endpoint(address: tuple[Any, ...]) -> str:
    """A socket's address as text."""
    host, port, *_ = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_endpoint(text: str) -> tuple[str, int]:
    """The host and the port of "10.0.0.1:80" or "[fd00::1]:80"."""
    host, _, port = text.rpartition(":")
    return host.strip("[]"), int(port)


def connect(server_at: str, secret: str, seconds: float) -> socket.socket:
    with ExitStack() as on_failure:
        server = on_failure.enter_context(
            socket.create_connection(split_endpoint(server_at), seconds)
        )
        _sockets.add(server)
        ours = os.urandom(NONCE_BYTES)
        nonces = receive_exactly(server, NONCE_BYTES) + ours
        server.sendall(ours + proof(secret, b"client", nonces))
        claim = receive_exactly(server, PROOF_BYTES)
        if not hmac.compare_digest(claim, proof(secret, b"server", nonces)):
            raise ConnectionError("it does not share this job's secret")
        on_failure.pop_all()
    return server


def answer_to(reply: bytes, nonce: bytes, secret: str) -> bytes:
    """The server's proof, for a client whose reply to the server's nonce holds a right one."""
    nonces, claim = nonce + reply[:NONCE_BYTES], reply[NONCE_BYTES:]
    if not hmac.compare_digest(claim, proof(secret, b"client", nonces)):
        raise ConnectionError("it does not share this job's secret")
    return proof(secret, b"server", nonces)


def admit(client: socket.socket, secret: str) -> None:
    """The server's side of `connect`, for one that has a thread to wait in."""
    client.settimeout(HANDSHAKE_SECONDS)
    client.sendall(nonce := os.urandom(NONCE_BYTES))
    client.sendall(answer_to(receive_exactly(client, NONCE_BYTES + PROOF_BYTES), nonce, secret))


def send_frame(connection: socket.socket, body: bytes) -> None:
    connection.sendall(LENGTH.pack(len(body)) + body)


def receive_frame(connection: socket.socket) -> bytes:
    length = int.from_bytes(receive_exactly(connection, LENGTH.size), "big")
    return receive_exactly(connection, length)


def receive_exactly(connection: socket.socket, count: int) -> bytes:
    """Fewer bytes only if the connection ends."""
    data = b""
    try:
        while len(data) < count and (more := connection.recv(count - len(data))):
            data += more
    except socket.timeout:
        raise NoAnswer("it does not answer") from None
    return data


def keep_alive(connection: socket.socket, seconds: float) -> None:
    interval = max(1, min(int(seconds / 4), 60))
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval)


def watch_link(connection: socket.socket, seconds: float) -> None:
    """Makes a cut link an error. The peer's kernel answers, so a busy or stopped peer is safe.

    That holds only while the peer's window has room: one that stays full counts as a dead link.
    """
    keep_alive(connection, seconds)
    milliseconds = int(min(seconds * 1000, 2**31 - 1))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)


def close(connection: socket.socket) -> None:
    """Also ends the wait of another thread."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()


def _disown() -> None:
    """A forked child that kept a connection open would hide its parent's death."""
    for inherited in _sockets:
        inherited.close()


os.register_at_fork(after_in_child=_disown)
