"""Merges the ranks' output, a prefix on every line, without tearing lines or progress bars."""

from __future__ import annotations

import os
import re
import selectors
import time
from pathlib import Path
from typing import IO

HOLD_SECONDS = 0.1  # how long the start of a line waits for its end
TAIL_BYTES = 4096

_PIECE = re.compile(rb"[^\r\n]*(?:\r?\n|\r)|[^\r\n]+")


class _Screen:
    """One place that output ends up in, and the source whose line is unfinished there."""

    def __init__(self) -> None:
        self.writer: _Source | None = None
        self.at_margin = True


class _Source:
    def __init__(self, prefix: str, target: int, screen: _Screen) -> None:
        self.tail = b""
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
                parts.append(self._prefix)
            parts.append(piece)
            screen.at_margin = piece.endswith((b"\r", b"\n"))
            screen.writer = None if piece.endswith(b"\n") else self
        with open(self._target, "wb", closefd=False) as target:
            target.writelines(parts)


class Relay:
    def __init__(self, log_folder: str | None) -> None:
        self._log_folder = log_folder
        self._logs: dict[tuple[int, int], Path] = {}
        self._selector = selectors.PollSelector()
        out = _Screen()
        self._screens = {1: out, 2: out if os.path.sameopenfile(1, 2) else _Screen()}
        self._sources: dict[tuple[int, int], _Source] = {}
        self.last_to_complain: int | None = None

    def add(self, rank: int, stdout: IO[bytes], stderr: IO[bytes]) -> None:
        for pipe, label, target in [(stdout, "stdout", 1), (stderr, "stderr", 2)]:
            self._sources[rank, target] = _Source(
                f"[{rank}]<{label}>:", target, self._screens[target]
            )
            self._selector.register(pipe, selectors.EVENT_READ, (rank, target))
            if self._log_folder:
                log = self._logs[rank, target] = Path(self._log_folder, f"rank.{rank}", label)
                log.parent.mkdir(parents=True, exist_ok=True)
                log.write_bytes(b"")

    def pump(self, timeout: float) -> bool:
        """Relays what comes within `timeout`. Returns whether anything did."""
        ready = self._selector.select(timeout)
        for key, _ in ready:
            rank, target = key.data
            if data := os.read(key.fd, 1 << 16):
                self._sources[key.data].feed(data)
                if key.data in self._logs:
                    with self._logs[key.data].open("ab") as log:
                        log.write(data)
                self.last_to_complain = rank if target == 2 else self.last_to_complain
            else:
                self._selector.unregister(key.fileobj)
        for source in self._sources.values():
            source.release(older_than=HOLD_SECONDS)
        return bool(ready)

    def finish(self) -> None:
        give_up = time.monotonic() + 2  # a daemon that left its group may write for ever
        while self.pump(timeout=0) and time.monotonic() < give_up:
            pass
        for source in self._sources.values():
            source.end_line()

    def last_words(self, rank: int) -> str:
        """The end of a rank's stderr, from its last traceback if that is in reach."""
        tail = self._sources[rank, 2].tail.decode(errors="replace")
        return tail[max(tail.rfind("Traceback (most recent call last)"), 0) :].rstrip()
