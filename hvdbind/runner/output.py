"""Merges the ranks' output, a prefix on every line, without tearing lines or progress bars."""

from __future__ import annotations

import os
import re
import time
from pathlib import Path

HOLD_SECONDS = 0.1  # how long the start of a line waits for its end
TAIL_BYTES = 4096

_PIECE = re.compile(rb"[^\r\n]*(?:\r?\n|\r)|[^\r\n]+")


class _Screen:
    """One place that output ends up in, and the source whose line is unfinished there."""

    def __init__(self) -> None:
        self.writer: _Source | None = None
        self.at_margin = True


class _Source:
    def __init__(self, prefix: str, target: int, screen: _Screen, timestamps: bool) -> None:
        self.tail = b""
        self._timestamps = timestamps
        self._prefix = prefix.encode()
        self._target = target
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
        with open(self._target, "wb", closefd=False) as target:
            target.writelines(parts)


class Relay:
    def __init__(self, size: int, log_folder: str | None, timestamps: bool) -> None:
        self._digits = len(str(size - 1))
        self._log_folder = log_folder
        self._timestamps = timestamps
        self._logs: dict[tuple[int, int], Path] = {}
        out = _Screen()
        self._screens = {1: out, 2: out if os.path.sameopenfile(1, 2) else _Screen()}
        self._sources: dict[tuple[int, int], _Source] = {}
        self._own = _Source("hvdrun: ", 2, self._screens[2], False)
        self.last_to_complain: int | None = None

    def add(self, rank: int) -> None:
        for label, target in [("stdout", 1), ("stderr", 2)]:
            prefix, screen = f"[{rank}]<{label}>:", self._screens[target]
            self._sources[rank, target] = _Source(prefix, target, screen, self._timestamps)
            if self._log_folder:
                log = Path(self._log_folder, f"rank.{rank:0{self._digits}}", label)
                log.parent.mkdir(parents=True, exist_ok=True)
                log.write_bytes(b"")
                self._logs[rank, target] = log

    def feed(self, rank: int, target: int, data: bytes) -> None:
        self._sources[rank, target].feed(data)
        if (rank, target) in self._logs:
            with self._logs[rank, target].open("ab") as log:
                log.write(data)
        self.last_to_complain = rank if target == 2 else self.last_to_complain

    def say(self, text: str) -> None:
        """A line of the launcher's own."""
        self._own.feed(os.fsencode(text) + b"\n")

    def release(self) -> None:
        for source in self._sources.values():
            source.release(older_than=HOLD_SECONDS)

    def finish(self) -> None:
        for source in self._sources.values():
            source.end_line()

    def last_words(self, rank: int) -> str:
        """The end of a rank's stderr, from its last traceback if that is in reach."""
        tail = self._sources[rank, 2].tail.decode(errors="replace")
        return tail[max(tail.rfind("Traceback (most recent call last)"), 0) :].rstrip()
