"""The coordinator: a small process through which the ranks of several hosts find each other.

It also tells them who has gone, and carries the failure detector's heartbeats. No op passes through
it, so in a steady step it is idle.

A client proves that it holds the secret, names its job and its rank, and then sends frames. Every
rank of the job gets the same compressed stream of all frames, from the first one on. An empty frame
in the stream says that its sender's connection has ended. The coordinator never looks inside one.

A job keeps its name only while it forms. Once all ranks have come, or one has left, the name is
free for the next `init()`.

A client sends an empty frame for each CREDIT_BYTES of the stream that it has read, and the stream
runs at most WINDOW_BYTES ahead of that. TCP's own window then never fills, however long a rank is
busy. That matters because TCP_USER_TIMEOUT takes a window that stays full for a dead link.

A client may instead be a host's monitor, or ask a question of the monitors. One who asks is told
how many those are, and then gets the answer of each in a frame.

It runs as a daemon, which sees no site packages. So it imports only the standard library and links.
"""

from __future__ import annotations

import asyncio
import json
import logging
import os
import socket
import struct
import sys
import zlib
from collections import defaultdict
from typing import Any

from hvdbind.control.links import (
    HANDSHAKE_SECONDS,
    LENGTH,
    NONCE_BYTES,
    PROOF_BYTES,
    answer_to,
    watch_link,
)

WINDOW_BYTES = 64 << 10
CREDIT_BYTES = WINDOW_BYTES // 4
RECORD = struct.Struct("!II")  # sender and length
NOBODY = 2**32 - 1  # the sender of a record that only tests the link


class _Listener:
    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._backlog = bytearray()
        self._credit = WINDOW_BYTES

    def write(self, data: bytes) -> None:
        self._backlog += data
        if count := min(self._credit, len(self._backlog)):
            self._writer.write(self._backlog[:count])
            del self._backlog[:count]
            self._credit -= count

    def add_credit(self) -> None:
        self._credit += CREDIT_BYTES
        self.write(b"")


class _Job:
    def __init__(self, size: int) -> None:
        self.absent = set(range(size))
        self.listeners: set[_Listener] = set()
        self._history: list[bytes] = []  # for those who have yet to come
        self._unsent: list[bytes] = []
        # The ranks send much the same bytes, so each after the first costs only a few.
        self._compressor = zlib.compressobj(1)

    def admit(self, rank: int, listener: _Listener) -> None:
        self.absent.remove(rank)
        self.listeners.add(listener)
        listener.write(b"".join(self._history))

    def publish(self, sender: int, body: bytes) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent += RECORD.pack(sender, len(body)), body

    def _flush(self) -> None:
        data = self._compressor.compress(b"".join(self._unsent))
        data += self._compressor.flush(zlib.Z_SYNC_FLUSH)
        self._unsent.clear()
        if self.absent:
            self._history.append(data)
        for listener in self.listeners:
            listener.write(data)


class _Monitors:
    """Those of one job."""

    def __init__(self) -> None:
        self._queues: list[asyncio.Queue[tuple[bytes, asyncio.StreamWriter]]] = []
        self._has_asked_once = False

    async def attend(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        queue: asyncio.Queue[tuple[bytes, asyncio.StreamWriter]] = asyncio.Queue()
        self._queues.append(queue)
        try:
            while True:
                question, asker = await queue.get()
                if not asker.is_closing():
                    _write_frame(writer, question)
                    _write_frame(asker, await _read_frame(reader))
        finally:
            self._queues.remove(queue)

    def ask(self, question: Any, once: bool, asker: asyncio.StreamWriter) -> None:
        """Of the questions that are to be asked only `once`, all but the first are declined."""
        if once and self._has_asked_once:
            _write_frame(asker, b"null")
            return
        self._has_asked_once |= once
        _write_frame(asker, b"%d" % len(self._queues))
        for queue in self._queues:
            queue.put_nowait((json.dumps(question).encode(), asker))


class _Coordinator:
    def __init__(self, secret: str, link_seconds: float) -> None:
        self._secret = secret
        self._link_seconds = link_seconds
        self._jobs: set[_Job] = set()  # those that have a listener
        self._forming: dict[str, _Job] = {}
        self._monitors: dict[str, _Monitors] = defaultdict(_Monitors)

    async def run(self, listeners: list[socket.socket]) -> None:
        """Until our starter has gone, which ends the input, and every client too."""
        asyncio.get_running_loop().set_exception_handler(_crash)
        for listener in listeners:
            await asyncio.start_server(self._serve, sock=listener, backlog=4096)
        testing = asyncio.create_task(self._test_links())
        await asyncio.to_thread(sys.stdin.read)
        while self._jobs:
            await asyncio.sleep(0.1)
        testing.cancel()

    async def _test_links(self) -> None:
        """TCP does not count a keepalive probe that this host's own queue has dropped."""
        while True:
            await asyncio.sleep(min(self._link_seconds / 4, 60))
            for job in self._jobs:
                job.publish(NOBODY, b"")

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            writer.write(nonce := os.urandom(NONCE_BYTES))
            reply = reader.readexactly(NONCE_BYTES + PROOF_BYTES)
            reply_in_time = await asyncio.wait_for(reply, HANDSHAKE_SECONDS)
            writer.write(answer_to(reply_in_time, nonce, self._secret))
            watch_link(writer.get_extra_info("socket"), self._link_seconds)
            greeting = json.loads(await _read_frame(reader))
            if isinstance(greeting, list):
                await self._attend(reader, writer, *greeting)
            elif "monitor" in greeting:
                await self._monitors[greeting["monitor"]].attend(reader, writer)
            else:
                self._monitors[greeting["ask"]].ask(greeting["question"], greeting["once"], writer)
                await reader.read()
        except (OSError, EOFError, asyncio.TimeoutError, asyncio.CancelledError):
            pass  # cancelled as the coordinator ends, which some Pythons would log as an error
        except Exception as error:
            _crash(asyncio.get_running_loop(), {"exception": error})
        writer.close()

    async def _attend(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter,
        name: str, rank: int, size: int,
    ) -> None:  # fmt: skip
        job = self._forming.setdefault(name, _Job(size))
        if rank not in job.absent:
            return
        listener = _Listener(writer)
        job.admit(rank, listener)
        self._jobs.add(job)
        if not job.absent:
            del self._forming[name]
        try:
            while True:
                if frame := await _read_frame(reader):
                    job.publish(rank, frame)
                else:
                    listener.add_credit()
        finally:
            job.listeners.remove(listener)
            job.publish(rank, b"")
            if self._forming.get(name) is job:
                del self._forming[name]
            if not job.listeners:
                self._jobs.remove(job)


def _crash(loop: asyncio.AbstractEventLoop, context: dict[str, object]) -> None:
    """asyncio would log an error and go on. After a lost frame the ranks would wait for good."""
    loop.default_exception_handler(context)
    if isinstance(error := context.get("exception"), Exception) and not isinstance(error, OSError):
        os._exit(1)


async def _read_frame(reader: asyncio.StreamReader) -> bytes:
    (length,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
    return await reader.readexactly(length)


def _write_frame(writer: asyncio.StreamWriter, body: bytes) -> None:
    if not writer.is_closing():
        writer.write(LENGTH.pack(len(body)) + body)


def main(listeners: list[socket.socket], secret: str, link_seconds: float) -> None:
    logging.basicConfig(level=logging.ERROR, format="%(message)s")  # a rank that dies is no news
    asyncio.run(_Coordinator(secret, link_seconds).run(listeners))
