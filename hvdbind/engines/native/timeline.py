"""A trace in Chrome's JSON format, which Perfetto opens. Each rank is a process in it.

All ranks append to one file, under a lock. Every write ends by closing the array again, so the file
is whole whenever a rank dies.
"""

from __future__ import annotations

import fcntl
import json
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hvdbind.engines.native.operation import Operation

_END = b"\n]\n"


class Timeline:
    def __init__(self, path: str, job: str, rank: int) -> None:
        """The first rank of a `job` to open the file empties it."""
        self._path, self._rank = path, rank
        self._events: deque[dict[str, Any]] = deque()
        self._failed = False
        self._file = open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", 0)  # noqa: SIM115
        heading = b"[" + json.dumps({"ph": "M", "name": "job", "args": {"id": job}}).encode()
        with self._locked():
            if self._file.read(len(heading)) != heading:
                self._file.truncate(0)
                os.pwrite(self._file.fileno(), heading + _END, 0)
        self._add("M", "process_name", args={"name": f"rank {rank}"})

    def op(self, operation: Operation, ends: bool) -> None:
        """Named ops get a track each, and unnamed ones a track for their kind."""
        (_, scope, name), kind = operation.key, operation.signature[0]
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
                self._file.seek(-len(_END), os.SEEK_END)
                while text:
                    text = text[self._file.write(text) :]
        except OSError as error:
            self._failed = True
            logging.getLogger("hvdbind").warning("hvdbind: %s ends here: %s", self._path, error)

    def close(self) -> None:
        self.flush()
        self._file.close()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        fcntl.lockf(self._file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN)
