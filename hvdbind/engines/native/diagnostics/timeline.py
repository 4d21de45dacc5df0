"""A trace in Chrome's JSON format, which Perfetto opens. Each rank is a process in it.

All ranks append to one file, under a lock. Every write ends by closing the array again, so the file
is whole whenever a rank dies. A write that finds no room is taken back.
"""

from __future__ import annotations

import errno
import fcntl
import json
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from hvdbind.engines.native.operation import Operation

_END = b"\n]\n"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Timeline:
    def __init__(self, path: str, job: str, rank: int) -> None:
        """The first rank of a `job` to open the file empties it."""
        self._path, self._rank = path, rank
        self._events: deque[dict[str, Any]] = deque()
        self._failed = False
        self._resources = ExitStack()
        try:
            self._open(job)
        except OSError as error:
            if error.errno not in _NO_ROOM:
                self._resources.close()
                raise
            self._fail(error)
        self._add("M", "process_name", args={"name": f"rank {rank}"})

    def _open(self, job: str) -> None:
        fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        self._file = self._resources.enter_context(open(fd, "r+b", 0))  # noqa: SIM115
        heading = b"[" + json.dumps({"ph": "M", "name": "job", "args": {"id": job}}).encode()
        with self._locked():
            if self._file.read(len(heading)) != heading:
                # Over the old text, whose room a full disk might not give back.
                self._write_from(0, heading + _END, instead=b"[]")
                self._file.truncate()

    def op(self, operation: Operation, ends: bool) -> None:
        """Named ops get a track each, and unnamed ones a track for their kind."""
        scope, name, kind = operation.key.scope, operation.key.name, operation.signature.kind
        details = {"error": operation.error} if ends and operation.error else {"op": name}
        track = f"{kind} {name}".rstrip() if scope else kind
        self._add("be"[ends], track, cat="op", id2={"local": hex(id(operation))}, args=details)

    def activity(self, name: str, ends: bool, **details: Any) -> None:
        self._add("BE"[ends], name, args=details)

    def _add(self, phase: str, name: str, **fields: Any) -> None:
        where = {"pid": self._rank, "tid": threading.get_native_id()}
        self._events.append(
            {"ph": phase, "name": name, "ts": time.time_ns() // 1000, **where, **fields}
        )

    def flush(self) -> None:
        """A full disk costs the rest of the trace, and not the job."""
        events = [self._events.popleft() for _ in range(len(self._events))]
        if self._failed or not events:
            return
        text = "".join(f",\n{json.dumps(event)}" for event in events).encode() + _END
        try:
            with self._locked():
                self._write_from(self._file.seek(-len(_END), os.SEEK_END), text, instead=_END)
        except OSError as error:
            self._fail(error)

    def _write_from(self, position: int, text: bytes, instead: bytes) -> None:
        """Ends the file with `instead` if the text does not fit."""
        self._file.seek(position)
        try:
            while text:
                text = text[self._file.write(text) :]
        except OSError:
            with suppress(OSError):
                self._file.seek(position)
                self._file.write(instead)
                self._file.truncate()
            raise

    def _fail(self, error: OSError) -> None:
        self._failed = True
        logging.getLogger("hvdbind").warning("hvdbind: %s ends here: %s", self._path, error)

    def close(self) -> None:
        self.flush()
        try:
            self._resources.close()
        except OSError as error:  # a network file system may report a full disk only now
            self._fail(error)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        fcntl.lockf(self._file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN)
