"""Turns the core's records into a timeline, and into a report of how each rank's time divides."""

from __future__ import annotations

import errno
import fcntl
import json
import logging
import os
import statistics
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

from hvdbind.engines.native.wording import Wording

if TYPE_CHECKING:
    from hvdbind._native import Engine, Record

COMPUTING, WAITING, TRANSFERRING = ACTIVITIES = "computing", "waiting", "transferring"
NOTICEABLE = 0.05  # of the run

_TIMES = "times "  # begins a note that has a rank's seconds in each activity
_END = b"\n]\n"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Recorder:
    """The core records only while there is a timeline or a stopwatch. Any thread may call it."""

    def __init__(self, core: Engine, rank: int, wording: Wording) -> None:
        self._core, self._rank, self._wording = core, rank, wording
        self._timeline: _Timeline | None = None
        self._stopwatch: _Stopwatch | None = None
        self._times: dict[int, dict[str, float]] = {}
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

    def start_stopwatch(self) -> None:
        self._stopwatch = _Stopwatch()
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
                self._core.publish(_TIMES + json.dumps([self._rank, seconds]))

    def hear(self, note: str) -> None:
        if note.startswith(_TIMES):
            rank, seconds = json.loads(note.removeprefix(_TIMES))
            self._times[rank] = seconds

    def table(self) -> str:
        """Of the times that the ranks have published, if any have."""
        lines = ["rank" + "".join(f"{name:>18}" for name in ACTIVITIES)]
        for rank, seconds in sorted(self._times.items()):
            total = sum(seconds.values())
            cells = (f"{seconds[name]:10.2f} s {seconds[name] / total:5.0%}" for name in ACTIVITIES)
            lines.append(f"{rank:4}{''.join(cells)}")
        return "\n".join([*lines, _conclusion(self._times)]) if self._times else ""


class _Stopwatch:
    """Each moment goes to one activity: a transfer if there is one, else any wait."""

    def __init__(self) -> None:
        self._seconds = dict.fromkeys(ACTIVITIES, 0.0)
        self._under_way = {TRANSFERRING: 0, WAITING: 0, COMPUTING: 1}
        self._since = time.monotonic()

    def count(self, records: list[Record]) -> None:
        """TensorFlow and MXNet wait in their own schedulers, so all of their op's time counts."""
        for record in records:
            if record.activity != "op" or record.holds_up_a_framework:
                self.read(record.time)
                activity = WAITING if record.activity == "op" else record.activity
                self._under_way[activity] += -1 if record.ends else 1

    def read(self, now: float) -> dict[str, float]:
        current = next(name for name, count in self._under_way.items() if count > 0)
        self._seconds[current] += now - self._since
        self._since = now
        return self._seconds


def _conclusion(times: Mapping[int, Mapping[str, float]]) -> str:
    """The rank that the others wait for is the one that waits least."""
    waits = {rank: seconds[WAITING] for rank, seconds in times.items()}
    straggler = min(waits, key=waits.__getitem__)
    least = waits.pop(straggler)
    lead = statistics.fmean(waits.values()) - least if waits else 0
    if lead <= NOTICEABLE * sum(times[straggler].values()):
        return "There is no straggler."
    return f"The straggler is rank {straggler}: the others waited {lead:.2f} s longer, on average."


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
