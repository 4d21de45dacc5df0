"""The hub's process. Runs as a script, by itself, so that no rank's work or death can delay it.

A client proves that it holds the secret, names a room and its seat there, and then sends frames.
Everyone in the room gets the same compressed stream of all frames, from the first one on. An empty
frame in the stream says that its sender's connection has ended. The hub never looks inside one.
"""

from __future__ import annotations

import asyncio
import hmac
import json
import os
import socket
import struct
import sys
import zlib
from contextlib import suppress

NONCE_BYTES = PROOF_BYTES = 32
HANDSHAKE_SECONDS = 10
LENGTH = struct.Struct("!I")
RECORD = struct.Struct("!II")  # sender and length


def proof(secret: str, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret.encode(), role + nonces, "sha256")


def watch_link(connection: socket.socket, seconds: float) -> None:
    """Makes a cut link an error. The peer's kernel answers, so a busy or stopped peer is safe."""
    interval = max(1, min(int(seconds / 4), 60))
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in [
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, interval),
        (socket.TCP_KEEPINTVL, interval),
        (socket.TCP_USER_TIMEOUT, int(min(seconds * 1000, 2**31 - 1))),
    ]:
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


class _Room:
    def __init__(self, size: int) -> None:
        self.empty_seats = set(range(size))
        self.listeners: set[asyncio.StreamWriter] = set()
        self._history: list[bytes] = []  # for those who have yet to come
        self._unsent: list[bytes] = []
        # The ranks send much the same bytes, so each after the first costs only a few.
        self._compressor = zlib.compressobj(1)

    def seat(self, rank: int, writer: asyncio.StreamWriter) -> None:
        self.empty_seats.remove(rank)
        self.listeners.add(writer)
        writer.write(b"".join(self._history))

    def publish(self, sender: int, body: bytes) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent += RECORD.pack(sender, len(body)), body

    def _flush(self) -> None:
        data = self._compressor.compress(b"".join(self._unsent))
        data += self._compressor.flush(zlib.Z_SYNC_FLUSH)
        self._unsent.clear()
        if self.empty_seats:
            self._history.append(data)
        for writer in self.listeners:
            writer.write(data)


class _Hub:
    def __init__(self, secret: str, link_seconds: float) -> None:
        self._secret = secret
        self._link_seconds = link_seconds
        self._rooms: dict[str, _Room] = {}

    async def run(self, doors: list[int]) -> None:
        """Until our starter has gone, which ends the input, and every client too."""
        for door in doors:
            await asyncio.start_server(self._serve, sock=socket.socket(fileno=door), backlog=4096)
        await asyncio.to_thread(sys.stdin.read)
        while any(room.listeners for room in self._rooms.values()):
            await asyncio.sleep(0.1)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError, asyncio.TimeoutError):
            if await asyncio.wait_for(self._is_ours(reader, writer), HANDSHAKE_SECONDS):
                watch_link(writer.get_extra_info("socket"), self._link_seconds)
                await self._relay(reader, writer)
        writer.close()

    async def _is_ours(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
        nonces = os.urandom(NONCE_BYTES)
        writer.write(nonces)
        nonces += await reader.readexactly(NONCE_BYTES)
        claim = await reader.readexactly(PROOF_BYTES)
        if not hmac.compare_digest(claim, proof(self._secret, b"rank", nonces)):
            return False
        writer.write(proof(self._secret, b"hub", nonces))
        return True

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        name, rank, size = json.loads(await _read_frame(reader))
        room = self._rooms.setdefault(name, _Room(size))
        if rank not in room.empty_seats:
            return
        room.seat(rank, writer)
        try:
            while True:
                room.publish(rank, await _read_frame(reader))
        finally:
            room.listeners.remove(writer)
            room.publish(rank, b"")
            if not (room.listeners or room.empty_seats):
                del self._rooms[name]


async def _read_frame(reader: asyncio.StreamReader) -> bytes:
    (length,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
    return await reader.readexactly(length)


if __name__ == "__main__":
    secret, link_seconds, doors = json.loads(sys.stdin.readline())
    asyncio.run(_Hub(secret, link_seconds).run(doors))
