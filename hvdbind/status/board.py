"""The board: a file in memory, in which each process of a launch on this host has a slot.

A slot holds the process's notice, its engine's history and its stacks. Readers need nothing of the
process, so it may be busy, stopped or dead. The file lasts while any process has it open.

Each such process binds an abstract Unix socket, whose name says where in /proc the file is. The
kernel lets only the same user open it there. The socket is also the doorbell that asks for stacks.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import secrets
import socket
import struct
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

# The parts of a slot. csrc/python/board.cpp has the first three.
HISTORY_BYTES = 128 * (1 + 4096)
_QUESTION, _ANSWER = struct.Struct("d"), struct.Struct("dQ")
_ANSWER_AT = HISTORY_BYTES + _QUESTION.size
_NOTICE_AT, SLOT_BYTES = 768 << 10, 1 << 20
_CLAIM_AT = 128  # in the first slot, which is no process's

_PREFIX = "hvdbind-board-1"  # with the version of the layout
_NAME = re.compile(rf"@{_PREFIX}-(\d+)-(\w+)-(\d+)-(\d+)-\w+$", re.MULTILINE | re.ASCII)
_TURN_SECONDS = 0.5

LAUNCHING, STARTING, RUNNING, LEFT = "launching", "starting", "running", "left"


class Contact(NamedTuple):
    """How to reach the monitors of a job's hosts."""

    endpoint: str  # the coordinator's
    secret: str
    channel: str


class LongWait(NamedTuple):
    title: str
    awaited: Sequence[int] | str  # ranks, or someone else by name
    since: float  # on this host's monotonic clock


class Notice(NamedTuple):
    """What a process says of itself."""

    host: str
    pid: int
    birth: int  # which tells it from a later process with its id
    command: str
    began: float
    doorbell: str
    job: str = ""
    phase: str = STARTING
    since: float = 0.0  # when the phase began, on the monotonic clock
    generation: int = 0
    rank: int | None = None
    size: int | None = None
    has_history: bool = False
    contact: Contact | None = None
    roster: Sequence[tuple[str, int | None]] = ()  # each rank's host and pid
    waits: Sequence[LongWait] = ()
    threads: Mapping[str, str] = {}  # their names, by their ids in hexadecimal
    skipped_steps: int = 0


class Process(NamedTuple):
    birth: int
    is_stopped: bool


def find_process(pid: int) -> Process | None:
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return None
    return None if state in b"ZX" else Process(int(fields[18]), state in b"Tt")


class Slot(NamedTuple):
    fd: int
    offset: int

    def history(self, length: int) -> bytes:
        return os.pread(self.fd, length, self.offset)

    def post(self, notice: Notice) -> None:
        text = json.dumps(notice).encode() + b"\0"
        if len(text) <= SLOT_BYTES - _NOTICE_AT:
            os.pwrite(self.fd, text, self.offset + _NOTICE_AT)
        elif notice.roster:
            self.post(notice._replace(roster=()))

    def notice(self) -> Notice | None:
        """A text that is being rewritten is read again."""
        for length in (4096, *[SLOT_BYTES - _NOTICE_AT] * 3):
            text = os.pread(self.fd, length, self.offset + _NOTICE_AT).partition(b"\0")[0]
            with suppress(ValueError, TypeError):
                read = Notice(*json.loads(text))
                waits = [LongWait(*wait) for wait in read.waits]
                return read._replace(contact=read.contact and Contact(*read.contact), waits=waits)
        return None

    def ask_for_stacks(self, doorbell: str, now: float) -> None:
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as bell:
            os.pwrite(self.fd, _QUESTION.pack(now), self.offset + HISTORY_BYTES)
            bell.setblocking(False)
            bell.sendto(b"?", f"\0{doorbell}")

    def stacks(self, asked: float) -> bytes | None:
        """None until the process has answered the question from that time, or a later one."""
        heading = os.pread(self.fd, _ANSWER.size, at := self.offset + _ANSWER_AT)
        answered, length = _ANSWER.unpack(heading)
        if answered < asked:
            return None
        text = os.pread(self.fd, length, at + _ANSWER.size)
        return text if os.pread(self.fd, _ANSWER.size, at) == heading else None

    def claim(self, what: str) -> bool:
        """Whether this process is the first of its board to claim that."""
        text = what.encode() + b"\0"
        try:
            fcntl.lockf(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
        is_first = os.pread(self.fd, len(text), _CLAIM_AT) != text
        os.pwrite(self.fd, text, _CLAIM_AT)
        fcntl.lockf(self.fd, fcntl.LOCK_UN)
        return is_first


class Boards:
    """This user's boards on this host. It keeps those that it has found, until it is closed."""

    def __init__(self) -> None:
        self.descriptors: dict[int, int] = {}  # by inode

    def find(self, only_key: str | None = None) -> None:
        """Anyone can bind a name, so it counts only if it leads to a board of this user's."""
        sockets = Path("/proc/self/net/unix").read_text(errors="replace")
        for user, key, pid, fd in _NAME.findall(sockets):
            if int(user) == os.geteuid() and only_key in (None, key):
                with suppress(OSError):
                    self._open(f"/proc/{pid}/fd/{fd}", key)

    def _open(self, path: str, key: str) -> None:
        if not os.readlink(path).startswith("/memfd:") or os.stat(path).st_ino in self.descriptors:
            return
        facts = os.fstat(fd := os.open(path, os.O_RDWR | os.O_NONBLOCK))
        heading = _heading(key)
        if facts.st_uid == os.geteuid() and os.pread(fd, len(heading), 0) == heading:
            self.descriptors[facts.st_ino] = fd
        else:
            os.close(fd)

    def notices(self) -> dict[Slot, Notice]:
        slots = (
            Slot(fd, offset)
            for fd in self.descriptors.values()
            for offset in range(SLOT_BYTES, os.fstat(fd).st_size, SLOT_BYTES)
        )
        return {slot: notice for slot in slots if (notice := slot.notice())}

    def keep_only(self, job: str) -> None:
        """Finds the boards of one job, and lets go of all others."""
        self.find()
        wanted = {slot.fd for slot, notice in self.notices().items() if notice.job == job}
        for inode, fd in list(self.descriptors.items()):
            if fd not in wanted:
                os.close(self.descriptors.pop(inode))

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.popitem()[1])


def _heading(key: str) -> bytes:
    return f"{_PREFIX} {key}\0".encode()


def take_slot(key: str) -> tuple[Slot, socket.socket]:
    """In the board of the launch that has that key, or in a new one. It also gives a doorbell."""
    from hvdbind import _native  # only now, as the launcher also runs from a checkout with no build

    boards, stem = Boards(), f"{_PREFIX}-{os.geteuid()}-{key}"
    with _taking_turns(stem) as has_turn:
        try:
            if has_turn:
                boards.find(key)
            if not boards.descriptors:
                boards.descriptors[0] = new = _native.memory_file()
                os.fchmod(new, 0o600)
                os.write(new, _heading(key))
            inode, fd = next(iter(boards.descriptors.items()))
            offset = max(os.fstat(fd).st_size, SLOT_BYTES)
            os.ftruncate(fd, offset + SLOT_BYTES)
            doorbell = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            doorbell.settimeout(None)
            doorbell.bind(f"\0{stem}-{os.getpid()}-{fd}-{secrets.token_hex(4)}")
            return Slot(boards.descriptors.pop(inode), offset), doorbell
        finally:
            boards.close()


@contextmanager
def _taking_turns(name: str) -> Iterator[bool]:
    """Whoever has the turn may be stopped. A process that does not get it makes a second board."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as turn:
        give_up = time.monotonic() + _TURN_SECONDS
        while not turn.getsockname() and time.monotonic() < give_up:
            try:
                turn.bind(f"\0{name}")
            except OSError:
                time.sleep(0.001)
        yield bool(turn.getsockname())
