"""Durable state: the ranks write a commit to disk now and then, and resume from it when they start.

A commit's copies never change, so a thread writes them while training goes on. Of the ranks that
share a folder, the first writes what they all have in common. Each rank writes its own local part.
"""

from __future__ import annotations

import atexit
import itertools
import logging
import os
import secrets
import signal
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, Callable, NamedTuple, Protocol

import numpy as np

from hvdbind.bootstrap import settings
from hvdbind.bootstrap.host import is_failing
from hvdbind.common import job
from hvdbind.common.collectives import Call, run
from hvdbind.common.host_arrays import own_adapter
from hvdbind.common.resuming import Gathering, Search, from_rank, on_all
from hvdbind.common.state_folder import Files, Manifest, StateFolder
from hvdbind.contract.ops import ALLREDUCE, Max, Sum

TERMINATED = 128 + signal.SIGTERM
SIGNAL_SECONDS = 1.0  # within which a signal for the whole job reaches all of its ranks

_log = logging.getLogger("hvdbind")


class Storable(Protocol):
    """A State. Each method is for the part that the ranks share, or else for this rank's own."""

    _synced_place: tuple[int, int] | None  # None until it has been synced

    def _has_local_part(self) -> bool: ...

    def _is_sharded(self) -> bool:
        """Whether its local part has shards, which can be divided anew among any other ranks."""

    def _gather_shards(self) -> Gathering: ...

    def _outline(self, local: bool) -> dict[str, str]:
        """The names and shapes that tell it from the state of another model."""

    def _export(self, local: bool) -> Files:
        """For just after `save`. It is quick, and the files do not change with the program's."""

    def _import(self, files: Mapping[str, bytes], local: bool) -> None:
        """Makes that the last commit, for `restore` to return to."""

    def restore(self) -> None: ...


class _Sigterm:
    """Notes the signal, and passes it on to the program's own handler."""

    def __init__(self) -> None:
        self.has_come = False
        self.is_handled = False  # by the program
        self._ours: Any = None
        self._theirs: Any = None

    def listen(self) -> None:
        """Call it often, since the program may set a handler at any time."""
        theirs = signal.getsignal(signal.SIGTERM)
        if theirs is signal.SIG_IGN or (theirs and theirs is self._ours) or not _is_main_thread():
            return

        def note(number: int, frame: FrameType | None) -> None:
            self.has_come = True
            if callable(theirs):
                self.is_handled = True
                theirs(number, frame)

        self._ours, self._theirs = note, theirs or signal.SIG_DFL
        signal.signal(signal.SIGTERM, note)

    def stop(self) -> None:
        if self._ours and signal.getsignal(signal.SIGTERM) is self._ours and _is_main_thread():
            signal.signal(signal.SIGTERM, self._theirs)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class _Commit(NamedTuple):
    shared: Files | None  # unless another rank writes that to this folder
    local: Files | None
    rank: int
    size: int


class Keeper:
    """Of one state."""

    def __init__(self, path: Path, program: str, state: Storable) -> None:
        self.sigterm = _Sigterm()
        self.is_running = False
        self._folder, self._program = StateFolder(path), program
        self._outline, self._local_outline = state._outline(False), state._outline(True)
        self._seconds = settings.state_seconds()
        self._job: job.Job | None = None
        self._run = secrets.randbits(32)
        self._is_first = False  # of the ranks that have this folder
        self._number = self._last_begun = self._last_whole = 0  # of commits
        self._due_at = 0.0  # the first commit is written at once, so that a fault shows early
        self._unwritten: _Commit | None = None
        self._writer = ThreadPoolExecutor(1, "hvdbind state")
        self._writing: Future[bool] | None = None
        self._has_written = False
        self._complaint = ""

    def prepare(self, state: Storable, must_load: bool) -> int | None:
        """Collective, before each sync. If it resumes, it returns the size that the job had."""
        if self._job is job.current() and not must_load:
            return None
        self.finish_writing()
        self._folder.close()
        rank = job.current().place.rank
        own = self._run, state._synced_place is not None, self._outline, self._last_whole
        self._run, has_synced, self._outline, self._last_whole = from_rank(0, own)
        on_all(partial(self._folder.open, self._run, settings.launch().generation, rank))
        self._is_first = self._folder.is_first(rank)
        gather = state._gather_shards if state._is_sharded() else None
        search = Search(self._folder, self._is_first, gather)
        search.check(self._program, self._outline)
        found = search.newest(self._local_outline) if must_load or not has_synced else None
        on_all(lambda: self._folder.adopt(self._program) if self._is_first else None)
        self._number = max(self._number, search.highest_number)
        self._job, self._writing = job.current(), None
        if not found:
            return None
        _note_use()
        self._unwritten = None
        state._import(found.shared, False)
        if found.local is not None:
            state._import(found.local, True)
        if found.shards:
            found.shards.finish()
        state.restore()
        self._last_whole, self._due_at = found.manifest.commit, time.monotonic() + self._seconds
        if not rank:
            _log.warning("hvdbind: resuming from %s.", self._folder.path / found.manifest.name)
        return found.manifest.size

    def commit(self, state: Storable, save: Callable[[], None]) -> None:
        """Collective, and it works while some ranks have joined."""
        _note_use()
        self.sigterm.listen()
        self._unwritten = None  # which holds the last commit's copies
        save()
        place, self._number = job.current().place, self._number + 1
        shared = state._export(False) if self._is_first else None
        local = state._export(True) if state._has_local_part() else None
        self._unwritten = _Commit(shared, local, place.rank, place.size)
        is_busy = bool(self._writing and not self._writing.done())
        own = self._number, time.monotonic() >= self._due_at, is_busy, self.sigterm.has_come
        self._number, is_due, any_is_busy, is_asked_to_end = _reduce(Max, own)
        if is_asked_to_end:
            self.write_together()
            self._end()
        elif is_due and not any_is_busy:
            self._note_last_write()
            self.write_last_commit()

    def write_together(self) -> None:
        """Collective. It waits, so that no rank leaves, and is missed, while another writes."""
        self._note_last_write()
        self.write_last_commit()
        self._note_last_write()

    def _note_last_write(self) -> None:
        self.finish_writing()
        has_written = self._writing and not self._writing.cancelled() and self._writing.result()
        if _reduce(Sum, [bool(has_written)]) == [job.current().place.size]:
            self._last_whole = self._last_begun

    def _end(self) -> None:
        """An elastic job goes on without the workers that have got the signal."""
        give_up = time.monotonic() + SIGNAL_SECONDS
        while settings.is_elastic() and not self.sigterm.has_come:
            if time.monotonic() > give_up:
                return
            time.sleep(0.01)
        if self._last_whole == self._number and not job.current().place.rank:
            _log.warning("hvdbind: SIGTERM: commit %d is in %s.", self._number, self._folder.path)
        sys.exit(TERMINATED)

    def write_last_commit(self) -> None:
        commit, self._unwritten = self._unwritten, None
        if not commit:
            return
        if self._writing:
            self._writing.cancel()  # unless it has begun
        manifest = Manifest(
            self._number, None, self._run, commit.size, commit.local is not None,
            self._last_whole, self._outline,
        )  # fmt: skip
        self._writing = self._writer.submit(self._write, manifest, commit)
        self._last_begun, self._due_at = self._number, time.monotonic() + self._seconds

    def _write(self, manifest: Manifest, commit: _Commit) -> bool:
        try:
            if commit.local is not None:
                own = manifest._replace(rank=commit.rank, outline=self._local_outline)
                self._folder.write(own, commit.local)
            if commit.shared is not None:
                self._folder.write(manifest, commit.shared)
                # The commit before may be damaged, or lack some rank's part.
                is_in_doubt = manifest.has_local_parts or not self._has_written
                self._folder.prune(manifest.commit, [manifest.last_whole] * is_in_doubt)
                self._has_written = True
        except Exception as error:
            first = error.__context__ if isinstance(error.__context__, OSError) else error
            if (cause := getattr(first, "strerror", None) or repr(first)) != self._complaint:
                _log.warning(
                    "hvdbind: commit %d could not be written to %s: %s. The job goes on, and the "
                    "earlier commits stay.",
                    manifest.commit, self._folder.path, cause,
                )  # fmt: skip
            self._complaint = cause
            return False
        self._complaint = ""
        return True

    def finish_writing(self) -> None:
        """A disk can hang."""
        seconds = min(settings.stall_limits().report, threading.TIMEOUT_MAX)
        if self._writing and wait([self._writing], seconds).not_done:
            path = self._folder.path
            _log.warning("hvdbind: stalled for %g s: waiting for a write to %s.", seconds, path)
            wait([self._writing])

    def leave(self, has_returned: bool) -> None:
        """The ranks need not agree on this write: a commit with a part missing is never used."""
        if has_returned or self.sigterm.has_come:
            self.write_last_commit()
        self._unwritten = None
        if self.sigterm.has_come:
            self.finish_writing()
        self.sigterm.stop()
        if has_returned and self.sigterm.has_come and not self.sigterm.is_handled:
            sys.exit(TERMINATED)

    def close(self) -> None:
        if self._writing:
            self._writing.add_done_callback(lambda _: self._folder.close())
        else:
            self._folder.close()


def _reduce(op: int, numbers: Sequence[int]) -> list[int]:
    adapter = own_adapter()
    own = adapter.from_numpy(np.array(numbers, np.int64))
    (result,) = run(adapter, Call(ALLREDUCE, f"commit.{len(numbers)}", op=op), [own])
    return list(map(int, adapter.to_numpy(result)))


_keepers: dict[int, Keeper] = {}  # by the id of their state, which stays picklable that way
_numbers = itertools.count(1)
_is_used = False


@contextmanager
def keeping(state: Storable, function: Callable[..., Any]) -> Iterator[Keeper | None]:
    """For the length of a function that `run` has wrapped. It gives None if there is no folder."""
    if not (folder := settings.state_dir()):
        yield None
        return
    if not (keeper := _keepers.get(id(state))):
        number, name = next(_numbers), getattr(function, "__qualname__", type(function).__name__)
        path = Path(folder) if number == 1 else Path(folder, f"state-{number}")
        script = os.path.basename(getattr(sys.modules["__main__"], "__file__", None) or "python")
        keeper = _keepers[id(state)] = Keeper(path, f"{name} in {script}", state)
        weakref.finalize(state, lambda key: _keepers.pop(key).close(), id(state)).atexit = False
    if keeper.is_running:
        yield keeper
        return
    has_returned, keeper.is_running = False, True
    keeper.sigterm.listen()
    try:
        yield keeper
        has_returned = True
    finally:
        keeper.is_running = False
        keeper.leave(has_returned)


def running_keeper(state: Storable) -> Keeper | None:
    keeper = _keepers.get(id(state))
    return keeper if keeper and keeper.is_running else None


def expect_a_state() -> None:
    """For rank 0, so that a program which never commits one does not pass for durable."""
    atexit.unregister(_warn_if_unused)
    atexit.register(_warn_if_unused, os.getpid())


def _note_use() -> None:
    global _is_used
    _is_used = True


def _warn_if_unused(pid: int) -> None:
    if pid == os.getpid() and not (_is_used or is_failing()):
        _log.warning(
            "hvdbind: %s has had no effect, as nothing was committed under hvd.elastic.run.",
            settings.STATE_DIR,
        )


def _disown() -> None:
    """A forked child, such as a pool's worker, must die of SIGTERM as it always did."""
    for keeper in reversed(_keepers.values()):
        keeper.sigterm.stop()


os.register_at_fork(after_in_child=_disown)
