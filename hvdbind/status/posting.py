"""What this process puts on the board. A job runs all the same if it can have no slot."""

from __future__ import annotations

import faulthandler
import hashlib
import os
import shlex
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from hvdbind.bootstrap.launch import Launch, launcher_pid
from hvdbind.status.board import STARTING, Notice, find_process, take_slot

if TYPE_CHECKING:
    from hvdbind import _native

_LONGEST_COMMAND = 200


def job_id(*identity: object) -> str:
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:8]


class Poster:
    """Keeps one slot's notice up to date. Any thread may call it."""

    def __init__(self, key: str, command: Sequence[str]) -> None:
        self.slot, self.doorbell = take_slot(key)
        process, name = find_process(os.getpid()), self.doorbell.getsockname()[1:].decode()
        self.notice = Notice(
            socket.gethostname(), os.getpid(), process.birth if process else 0,
            shlex.join(command)[:_LONGEST_COMMAND], time.time(), name,
        )  # fmt: skip
        self._lock = threading.RLock()

    def post(self, **changes: Any) -> None:
        with self._lock, suppress(OSError):
            if "phase" in changes:
                changes.update(since=time.monotonic(), waits=())
            self.notice = self.notice._replace(**changes)
            self.slot.post(self.notice)

    def close(self) -> None:
        self.doorbell.close()
        os.close(self.slot.fd)


# A rank's slot, which its process keeps from the first `init()` on.

own: Poster | None = None
_board: _native.Board | None = None


def begin(launch: Launch, comm: Any) -> None:
    """For an `init()` that may yet have to wait. Those that differ in `comm` form other jobs."""
    origin = launch.job or launcher_pid(launch)
    rank, size = launch.rank, launch.size
    if comm and isinstance(comm, tuple):
        rank, size = comm.index(rank) if rank in comm else None, len(comm)
    elif comm:
        rank, size, comm = comm.Get_rank(), comm.Get_size(), _world_ranks(comm)
    if launch.worker is not None and not launch.generation:  # its rank is only a guess so far
        rank = size = None
    if not own:
        with suppress(OSError):
            _open(job_id(origin))
    post(
        job=job_id(origin, comm) if comm else job_id(origin), phase=STARTING,
        generation=launch.generation, rank=rank, size=size, has_history=False, contact=None,
        roster=(), threads=_thread_names(),
    )  # fmt: skip


def _world_ranks(comm: Any) -> tuple[int, ...]:
    world = sys.modules["mpi4py.MPI"].COMM_WORLD
    return tuple(comm.group.Translate_ranks(range(comm.size), world.group))


def _open(key: str) -> None:
    global own, _board
    from hvdbind import _native

    poster, dump_file = Poster(key, sys.argv), _native.memory_file()
    # Only a child of the board's ever gets the signal. If that child crashes, the job goes on, but
    # faulthandler prints nothing more for a signal in this rank.
    spare = range(signal.SIGRTMAX - 2, signal.SIGRTMIN, -1)
    number = next((n for n in spare if signal.getsignal(n) == signal.SIG_DFL), 0)
    if number:
        faulthandler.register(number, dump_file)
    _board = _native.Board(*poster.slot, poster.doorbell.fileno(), _dump_stacks, number, dump_file)
    own = poster


def _dump_stacks() -> bytes:
    from hvdbind import _native

    post(threads=_thread_names())
    with open(_native.memory_file(), "w+b", buffering=0) as file:
        faulthandler.dump_traceback(file)
        file.seek(0)
        return file.read()


def _thread_names() -> dict[str, str]:
    return {f"{thread.ident or 0:x}": thread.name[:80] for thread in threading.enumerate()}


def post(**changes: Any) -> None:
    if own:
        own.post(**changes)


def follow(core: _native.Engine) -> None:
    if _board:
        _board.follow(core)
        post(has_history=True)


def count_step() -> None:
    if _board:
        _board.count_step()


def _disown() -> None:
    """A forked child is no rank, and has no thread that would answer."""
    global own, _board
    if own:
        own.close()
    own = _board = None


os.register_at_fork(after_in_child=_disown)
