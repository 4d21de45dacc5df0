"""Starting and ending a job, and asking about it."""

from __future__ import annotations

import atexit
import logging
import sys
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

from hvdbind import engines
from hvdbind.common import job, membership
from hvdbind.common import process_sets as sets
from hvdbind.common.extension import imported_frameworks
from hvdbind.common.process_sets import ProcessSet
from hvdbind.contract import settings
from hvdbind.contract.ledger import JOINED, LEFT, tell_launcher

_lock = threading.RLock()
_log = logging.getLogger("hvdbind")


def init(comm: Any = None, process_sets: Sequence[ProcessSet] | str | None = None) -> None:
    """Joins the job that the launcher started. A second call does nothing.

    `comm` lists the launched ranks that form the job, or is an mpi4py communicator.
    `process_sets` lists sets to register, or is "dynamic", which Horovod needs for
    `add_process_set` and the native engine does not.
    """
    dynamic = isinstance(process_sets, str) and process_sets.lower() == "dynamic"
    initial: list[Any] = [] if dynamic else list(process_sets or ())
    if not all(isinstance(entry, ProcessSet) for entry in initial):
        raise ValueError(f'process_sets takes ProcessSets or "dynamic", not {process_sets!r}.')
    comm = None if comm is None else sets.parse_ranks(comm, "comm")
    with _lock:
        if job.running is None:
            membership.enter(partial(_start, comm, initial, dynamic))
        else:
            _recognise(initial)


def _start(comm: Any, initial: list[ProcessSet], dynamic: bool) -> None:
    if level := settings.log_level():
        _log.setLevel(level)
        if not _log.hasHandlers():
            _log.addHandler(logging.StreamHandler())
    listed = [entry.ranks for entry in initial if entry.ranks is not None]
    expected_size = len(comm) if comm and isinstance(comm, tuple) else settings.launch().size
    for index, ranks in enumerate(listed if expected_size else ()):
        sets.check_new(ranks, expected_size or 0, listed[:index])
    wanted = [entry.mpi_comm or tuple(entry.ranks or ()) for entry in initial]
    tell_launcher(settings.launch(), JOINED, None)
    job.running = job.Job(engines.start(imported_frameworks, comm, wanted, dynamic))
    # Registered last so that it runs first, before any framework's own teardown.
    atexit.unregister(shutdown)
    atexit.register(shutdown)
    try:
        all_members = job.running.engine.initial_process_sets()
    except BaseException:
        shutdown()
        raise
    for process_set, members in zip([sets.global_process_set, *initial], all_members):
        sets.register(process_set, members)
    sets.global_process_set.mpi_comm = None if isinstance(comm, tuple) else comm
    _log.info("hvdbind: rank %d of %d, on the %s engine", rank(), size(), engine_name())


def _recognise(process_sets: list[ProcessSet]) -> None:
    """Gives ids to the sets of a repeated `init()`."""
    known = {members.ranks: members for members in job.current().process_sets.values()}
    for process_set in process_sets:
        members = known.get(tuple(process_set.ranks or ()))
        if members is None:
            raise ValueError(f"init() has already run without {process_set}; use add_process_set.")
        sets.register(process_set, members)


def shutdown() -> None:
    """Leaves the job. `init()` may be called again afterwards."""
    failing = hasattr(sys, "last_value")  # then the peers should hear of it at once
    if job.running and not (job.running.inherited or failing):
        job.running.flush()
    with _lock:
        ending, job.running = job.running, None
        if ending is None:
            return
        sets.forget_all()
        if not ending.inherited:
            tell_launcher(settings.launch(), LEFT, ending.engine.close())


def is_initialized() -> bool:
    return job.running is not None


def engine_name() -> str:
    """The engine that `init()` chose: "shm", "mpi", "gloo" or "horovod"."""
    return job.current().engine.name


def size() -> int:
    return job.current().place.size


def rank() -> int:
    return job.current().place.rank


def local_size() -> int:
    """The number of ranks on this host."""
    return job.current().place.local_size


def local_rank() -> int:
    return job.current().place.local_rank


def cross_size() -> int:
    """The number of hosts that have a rank with this local rank."""
    return job.current().place.cross_size


def cross_rank() -> int:
    return job.current().place.cross_rank


def is_homogeneous() -> bool:
    """Whether every host has the same number of ranks."""
    return job.current().place.is_homogeneous
