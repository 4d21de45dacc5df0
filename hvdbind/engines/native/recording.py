"""Turns the core's records into a timeline, and passes them on to the report's stopwatch."""

from __future__ import annotations

import errno
import fcntl
import json
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from hvdbind.engines.native.report import WAITING, RankTimes, Stopwatch, report
from hvdbind.engines.native.wording import Wording

if TYPE_CHECKING:
    from hvdbind._native import Engine, Record

_TIMES = "times "  # begins a note that has a rank's part of the report
_END = b"\n]\n"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Recorder:
    """The core records only while there is a timeline or a stopwatch. Any thread may call it."""

    def __init__(self, core: Engine, rank: int, wording: Wording) -> None:
        self._core, self._rank, self._wording = core, rank, wording
        self._timeline: _Timeline | None = None
        self._stopwatch: Stopwatch | None = None
        self._link_speeds: dict[int, float] = {}
        self._times: dict[int, RankTimes] = {}
        self._lock = threading.RLock()

    def start_timeline(self, path: str, job: str) -> None:
        with self._lock:
            self.stop_timeline()
            self._timeline = _Timeline(path, job, self._rank, self._wording)
            self._core.set_recording(True)

    def stop_timeline(self) -> None:
        with self._lock:
            self._core.set_recording(bool(self._stopwatch))
            self.flush()
            timeline, self._timeline = self._timeline, None
            if timeline:
                timeline.close()

    def start_stopwatch(self, link_speeds: dict[int, float]) -> None:
        self._stopwatch, self._link_speeds = Stopwatch(), link_speeds
        self._core.set_recording(True)

    def flush(self) -> None:
        with self._lock:
            records = self._core.take_records()
            if self._timeline:
                self._timeline.write(records)
            if self._stopwatch:
                self._stopwatch.count(records)

    def publish_times(self) -> None:
        with self._lock:
            self.flush()
            if self._stopwatch:
                seconds = self._stopwatch.read(time.monotonic())
                own = RankTimes(socket.gethostname(), seconds, list(self._link_speeds.items()))
                self._core.publish(_TIMES + json.dumps([self._rank, own]))

    def hear(self, note: str) -> None:
        if note.startswith(_TIMES):
            rank, fields = json.loads(note.removeprefix(_TIMES))
            self._times[rank] = RankTimes(*fields)

    def table(self) -> str:
        """Of the times that the ranks have published, if any have."""
        return report(self._times) if self._times else ""


class _Timeline:
    """A trace in Chrome's JSON format, which Perfetto opens. Each rank is a process in it.

    All ranks append to one file, under a lock. Every write ends by closing the array again, so the
    file is whole whenever a rank dies. A write that finds no room is taken back.
    """

    def __init__(self, path: str, job: str, rank: int, wording: Wording) -> None:
        """The first rank of a `job` to open the file empties it."""
        self._path, self._rank, self._wording = path, rank, wording
        self._epoch = time.time() - time.monotonic()
        self._failed = False
        self._resources = ExitStack()
        try:
            self._open(job)
        except OSError as error:
            if error.errno not in _NO_ROOM:
                self._resources.close()
                raise
            self._fail(error)
        self._append([{"ph": "M", "name": "process_name", "args": {"name": f"rank {rank}"}}])

    def _open(self, job: str) -> None:
        fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        self._file = self._resources.enter_context(open(fd, "r+b", 0))  # noqa: SIM115
        heading = b"[" + json.dumps({"ph": "M", "name": "job", "args": {"id": job}}).encode()
        with self._locked():
            if self._file.read(len(heading)) != heading:
                # Over the old text, whose room a full disk might not give back.
                self._write_from(0, heading + _END, instead=b"[]")
                self._file.truncate()

    def write(self, records: list[Record]) -> None:
        self._append(list(map(self._event, records)))

    def _event(self, record: Record) -> dict[str, Any]:
        """Named ops get a track each, and unnamed ones a track for their kind."""
        label = record.label
        when = {"ts": round((self._epoch + record.time) * 1e6), "tid": record.thread}
        if record.activity != "op":
            details = {"op": label.name} if record.activity == WAITING else {"ops": record.number}
            begun = {} if record.ends else details
            return {"ph": "BE"[record.ends], "name": record.activity, **when, "args": begun}
        error = record.fault and self._wording.explain(label, record.fault)
        return {
            "ph": "be"[record.ends],
            "name": f"{label.kind} {label.name}".rstrip() if label.is_named else label.kind,
            **when,
            "cat": "op",
            "id2": {"local": hex(record.number)},
            "args": {"error": error} if error else {"op": label.name},
        }

    def _append(self, events: list[dict[str, Any]]) -> None:
        """A full disk costs the rest of the trace, and not the job."""
        if self._failed or not events:
            return
        lines = (json.dumps({**event, "pid": self._rank}) for event in events)
        text = "".join(f",\n{line}" for line in lines).encode() + _END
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
