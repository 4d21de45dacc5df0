"""Merges the ranks' output, a prefix on every line, without tearing lines or progress bars.

An agent imports it, so it uses only the standard library.
"""

from __future__ import annotations

import codecs
import io
import logging
import os
import queue
import re
import select
import selectors
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Callable

# Writing to a pipe, file or terminal without waiting for its reader.

FULL_BYTES = 1 << 20
PIECE_BYTES = 1 << 14  # small, so that a slow reader can be told from one that has stopped


def write_all(fd: int, data: bytes) -> None:
    """Also to a descriptor that another of its users has made non-blocking."""
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:
            writable = select.poll()
            writable.register(fd, select.POLLOUT)
            writable.poll()


class Outbox:
    """A thread does the writing, since the file's other users may need it to stay blocking."""

    def __init__(self, file: IO[bytes]) -> None:
        self.backlog = 0  # the bytes that are not written yet
        self.error: OSError | None = None  # of the last write that failed; its data is dropped
        self._file = file
        self._queue: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._counting = threading.Lock()
        self._writing_since: float | None = None
        threading.Thread(target=self._write, name="hvdbind outbox", daemon=True).start()

    def put(self, data: bytes) -> None:
        with self._counting:
            self.backlog += len(data)
        self._queue.put(data)

    def is_full(self) -> bool:
        """It takes more all the same, so a caller that can wait should."""
        return self.backlog > FULL_BYTES

    def blocked_seconds(self) -> float:
        since = self._writing_since
        return 0 if since is None else time.monotonic() - since

    def close(self) -> None:
        """Closes the file once the backlog is written."""
        self._queue.put(None)

    def _write(self) -> None:
        with self._file:
            while (data := self._queue.get()) is not None:
                try:
                    for start in range(0, len(data), PIECE_BYTES):
                        self._writing_since = time.monotonic()
                        write_all(self._file.fileno(), data[start : start + PIECE_BYTES])
                except OSError as error:
                    self.error = error
                self._writing_since = None
                with self._counting:
                    self.backlog -= len(data)


# The relay.

HOLD_SECONDS = 0.1  # how long the start of a line waits for its end
BUSY_HOLD_SECONDS = 1.0  # while output streams in, the end of a line may be queued behind it
TAIL_BYTES = 4096
PIPE_BYTES = 1 << 20  # all that a pipe can hold
UNREAD_SECONDS = 1.0  # after which a job that is ending gives up on the reader

_UNWRITABLE = "cannot write the ranks' output: %s. The job goes on without it."
_PIECE = re.compile(rb"[^\r\n]*(?:\r?\n|\r)|[^\r\n]+")


@contextmanager
def piped_to(stream: IO[str]) -> Iterator[int]:
    """A descriptor whose lines go to a stream that may have none, such as a notebook's."""

    def copy() -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        with open(reading, "rb", 0) as pipe, selectors.PollSelector() as selector:
            selector.register(pipe, selectors.EVENT_READ)
            while True:
                # A process that was forked meanwhile may hold the pipe open for ever.
                is_last = written.is_set()
                if selector.select(0 if is_last else HOLD_SECONDS):
                    data = pipe.read(PIPE_BYTES)
                    show(decoder.decode(data, final=not data))
                    is_last = is_last or not data
                if is_last:
                    return

    def show(text: str) -> None:
        try:
            encoding = getattr(stream, "encoding", None) or "utf-8"
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()
        except Exception as error:
            if not failed.is_set():
                logging.getLogger("hvdbind").warning(f"hvdbind: {_UNWRITABLE}", error)
            failed.set()

    reading, writing = os.pipe()
    written, failed = threading.Event(), threading.Event()
    copier = threading.Thread(target=copy, name="hvdbind output", daemon=True)
    copier.start()
    try:
        yield writing
    finally:
        os.close(writing)
        written.set()
        copier.join()


class _Screen:
    """One place that output ends up in, and the source whose line is unfinished there."""

    def __init__(self, fd: int) -> None:
        self.outbox = Outbox(io.FileIO(fd, "wb", closefd=False))
        self.writer: _Source | None = None
        self.at_margin = True
        self.patient = True

    def is_abandoned(self) -> bool:
        return not self.patient and self.outbox.blocked_seconds() > UNREAD_SECONDS

    def is_drained(self) -> bool:
        return not self.outbox.backlog or self.is_abandoned()

    def show(self, text: bytes) -> None:
        if not (self.outbox.is_full() and self.is_abandoned()):
            self.outbox.put(text)


class _Source:
    def __init__(self, prefix: str, screen: _Screen, timestamps: bool) -> None:
        self.tail = b""
        self._timestamps = timestamps
        self._prefix = prefix.encode()
        self._screen = screen
        self._held = b""
        self._held_since = 0.0

    def feed(self, data: bytes) -> None:
        self.tail = (self.tail + data)[-TAIL_BYTES:]
        lines, newline, rest = (self._held + data).rpartition(b"\n")
        if newline or not self._held:
            self._held_since = time.monotonic()
        self._held = rest
        self._show(lines + newline)

    def release(self, older_than: float) -> None:
        if self._held and time.monotonic() - self._held_since >= older_than:
            held, self._held = self._held, b""
            self._show(held)

    def hold_anew(self) -> None:
        self._held_since = time.monotonic()

    def end_line(self) -> None:
        self.release(older_than=0)
        if self._screen.writer is self:
            self._show(b"\n")

    def _show(self, text: bytes) -> None:
        screen, parts = self._screen, []
        for piece in _PIECE.findall(text):
            if screen.writer not in (None, self):
                parts.append(b"\n")
                screen.writer, screen.at_margin = None, True
            only_a_break = piece == b"\r" or (screen.writer and not piece.strip(b"\r\n"))
            if screen.at_margin and not only_a_break:
                parts += [time.asctime().encode()] * self._timestamps + [self._prefix]
            parts.append(piece)
            screen.at_margin = piece.endswith((b"\r", b"\n"))
            screen.writer = None if piece.endswith(b"\n") else self
        if parts:
            screen.show(b"".join(parts))


class Relay:
    """It never waits for a reader, and a write that fails costs only a warning."""

    def __init__(
        self, size: int, log_folder: str | None, timestamps: bool, output: tuple[int, int] = (1, 2)
    ) -> None:
        self._digits = len(str(size - 1))
        self._log_folder = log_folder
        self._timestamps = timestamps
        self._logs: dict[tuple[int, int], LogFile] = {}
        out = _Screen(output[0])
        self._screens = {1: out, 2: out if os.path.sameopenfile(*output) else _Screen(output[1])}
        self._sources: dict[tuple[int, int], _Source] = {}
        self._unlabelled = {target: _Source("", self._screens[target], False) for target in STREAMS}
        self._own = _Source("hvdrun: ", self._screens[2], False)
        self._warned: set[str] = set()
        self.last_to_complain: int | None = None

    def add(self, rank: int) -> None:
        for target, label in STREAMS.items():
            prefix, screen = f"[{rank}]<{label}>:", self._screens[target]
            self._sources[rank, target] = _Source(prefix, screen, self._timestamps)
            if self._log_folder:
                path = Path(self._log_folder, f"rank.{rank:0{self._digits}}", label)
                self._logs[rank, target] = LogFile(path, partial(self._warn, "logs"))

    def feed(self, rank: int, target: int, data: bytes) -> None:
        if (rank, target) not in self._sources:  # mpiexec may start more than it was asked for
            self.add(rank)
        self._sources[rank, target].feed(data)
        if (rank, target) in self._logs:
            self._logs[rank, target].append(data)
        self.last_to_complain = rank if target == 2 else self.last_to_complain

    def feed_unlabelled(self, target: int, data: bytes) -> None:
        """Another launcher's own text."""
        self._unlabelled[target].feed(data)

    def is_full(self) -> bool:
        """Whether the ranks should wait for a reader that has fallen behind."""
        return any(s.outbox.is_full() and not s.is_abandoned() for s in self._screens.values())

    def is_broken(self) -> bool:
        """Whether a reader has ended, as `head` does."""
        return any(isinstance(s.outbox.error, BrokenPipeError) for s in self._screens.values())

    def lose_patience(self) -> None:
        """From now on, output that nobody reads is dropped so that the ranks can save."""
        for screen in self._screens.values():
            screen.patient = False

    def _warn(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self.say(text)

    def say(self, text: str) -> None:
        """A line of the launcher's own."""
        self._own.feed(os.fsencode(text) + b"\n")

    def release(self, older_than: float = HOLD_SECONDS) -> None:
        """Shows the unfinished lines that have waited for that long."""
        is_full = self.is_full()  # then no rank is read, so no line's end can come
        for source in (*self._sources.values(), *self._unlabelled.values()):
            if is_full:
                source.hold_anew()
            else:
                source.release(older_than)
        self._check_writes()

    def _check_writes(self) -> None:
        if (error := self._screens[1].outbox.error) and not self.is_broken():
            self._warn("stdout", _UNWRITABLE % error.strerror)

    def end_lines(self) -> None:
        for source in (*self._sources.values(), *self._unlabelled.values()):
            source.end_line()

    def is_drained(self) -> bool:
        drained = self._screens[1].is_drained()
        self._check_writes()  # which may add to stderr
        return drained and self._screens[2].is_drained()

    def close(self) -> None:
        for screen in self._screens.values():
            screen.outbox.close()

    def last_words(self, rank: int) -> str:
        """The end of a rank's stderr, from its last traceback if that is in reach."""
        tail = self._sources[rank, 2].tail.decode(errors="replace")
        return tail[max(tail.rfind("Traceback (most recent call last)"), 0) :].rstrip()


# The copies of a rank's output that --output-filename asks for.

STREAMS = {1: "stdout", 2: "stderr"}


class LogFile:
    """Each write opens it anew, so it goes on once there is room again or its folder is removed."""

    def __init__(self, path: Path, warn: Callable[[str], None]) -> None:
        self._path = path
        self._warn = warn
        self._write(b"", "wb")

    def append(self, data: bytes) -> None:
        self._write(data, "ab")

    def _write(self, data: bytes, mode: str) -> None:
        try:
            if mode == "ab" and not self._path.parent.exists():
                self._warn(f"{self._path} has vanished. The job goes on, and starts it again.")
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open(mode) as file:
                file.write(data)
        except OSError as error:
            self._warn(
                f"cannot write {self._path}: {error.strerror}. "
                "The job goes on, and the files of --output-filename will lack some output."
            )
