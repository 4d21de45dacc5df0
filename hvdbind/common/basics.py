"""Starting and ending a job, asking about it and its libraries, and recording its timeline."""

from __future__ import annotations

import atexit
import logging
import os
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from hvdbind import engines
from hvdbind.bootstrap import settings
from hvdbind.bootstrap.group import leave_seat
from hvdbind.bootstrap.host import fill_standard_descriptors, is_failing
from hvdbind.bootstrap.worker_events import JOINED, LEFT, tell_launcher
from hvdbind.common import children, durable, job, membership
from hvdbind.common import process_sets as sets
from hvdbind.common.extension import imported_frameworks
from hvdbind.common.process_sets import ProcessSet
from hvdbind.status import board, posting, reports


class _Arguments(NamedTuple):
    """What `init()` was given."""

    comm: Any = None
    process_sets: tuple[ProcessSet, ...] = ()
    dynamic: bool = False


_latest = _Arguments()  # a reset repeats them, as a new worker's `init()` will
_lock = threading.RLock()
_log = logging.getLogger("hvdbind")


def init(comm: Any = None, process_sets: Sequence[ProcessSet] | str | None = None) -> None:
    """Joins the job that the launcher started. A second call does nothing.

    `comm` lists the launched ranks that form the job, or is an mpi4py communicator. `process_sets`
    lists sets to register, or is "dynamic", which Horovod needs for `add_process_set` and the
    native engine does not.

    Raises ValueError for a bad argument or setting, and HorovodInternalError if the ranks cannot
    connect.
    """
    dynamic = isinstance(process_sets, str) and process_sets.lower() == "dynamic"
    initial: list[Any] = [] if dynamic else list(process_sets or ())
    if not all(isinstance(entry, ProcessSet) for entry in initial):
        raise ValueError(f'process_sets takes ProcessSets or "dynamic", not {process_sets!r}.')
    comm = None if comm is None else sets.parse_ranks(comm, "comm")
    fill_standard_descriptors()
    with _lock:
        if job.running is not None:
            job.running.check_launch()
            sets.recognise(initial)
        elif children.init_as_child(comm, initial):
            return
        elif comm is None and process_sets is None and settings.is_elastic():
            _enter(_latest)  # it may be a reset of the program's own
        else:
            _enter(_Arguments(comm, tuple(initial), dynamic))


def restart() -> None:
    """Leaves the job, and joins it again with the arguments of the last `init()`."""
    shutdown()
    with _lock:
        _enter(_latest)


def _enter(arguments: _Arguments) -> None:
    if settings.is_elastic():  # it waits for its place first
        posting.begin(settings.launch(), arguments.comm)
    try:
        membership.enter(partial(_start, arguments))
    except BaseException:
        posting.post(phase=board.LEFT)
        raise
    posting.post(phase=board.RUNNING, rank=rank(), size=size())


def _start(arguments: _Arguments) -> None:
    global _latest
    if level := settings.log_level():
        _log.setLevel(level)
        if not _log.hasHandlers():
            _log.addHandler(logging.StreamHandler())
    comm, given, dynamic = arguments
    expected_size = len(comm) if comm and isinstance(comm, tuple) else settings.launch().size
    initial = sets.usable_at(expected_size, given)
    wanted = [entry.mpi_comm or tuple(entry.ranks or ()) for entry in initial]
    posting.begin(settings.launch(), comm)
    tell_launcher(settings.launch(), JOINED, None)
    try:
        job.running = job.Job(engines.start(imported_frameworks, comm, wanted, dynamic))
    except BaseException:
        leave_seat()
        raise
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
    sets.begin(given, after_reset=arguments is _latest or settings.launch().generation > 1)
    _latest = arguments
    children.announce()
    if settings.state_dir() and not rank():
        durable.expect_a_state()
    sets.global_process_set.mpi_comm = None if isinstance(comm, tuple) else comm
    _log.info("hvdbind: rank %d of %d, on the %s engine", rank(), size(), engine_name())


def shutdown() -> None:
    """Leaves the job, and fails the ops that still need this rank.

    It also runs at exit, and `init()` may be called again afterwards.
    """
    failing = is_failing()  # then the peers should hear of it at once
    try:
        if job.running and not job.running.inherited:
            reports.explain_failure(settings.launch()) if failing else job.running.flush()
    finally:
        _leave()


def _leave() -> None:
    with _lock:
        ending, job.running = job.running, None
        if ending is None:
            return
        job.forget_ops()
        sets.forget_all()
        children.announce()
        leave_seat()
        if not ending.inherited:
            tell_launcher(settings.launch(), LEFT, ending.engine.close())
            posting.post(phase=board.LEFT)


def is_initialized() -> bool:
    """Returns whether this process is in a job, which is from `init()` until `shutdown()`."""
    return job.running is not None


def engine_name() -> str:
    """Returns the engine that `init()` chose: "shm", "mpi", "gloo" or "horovod".

    Raises ValueError before `init()`.
    """
    return job.current().engine.name


def size() -> int:
    """Returns the number of ranks in the job. Raises ValueError before `init()`."""
    return job.current().place.size


def rank() -> int:
    """Returns this process's rank, from 0 up. Raises ValueError before `init()`."""
    return job.current().place.rank


def local_size() -> int:
    """Returns the number of ranks on this host. Raises ValueError before `init()`."""
    return job.current().place.local_size


def local_rank() -> int:
    """Returns this rank's index on its host. Raises ValueError before `init()`."""
    return job.current().place.local_rank


def cross_size() -> int:
    """Returns the number of hosts that have a rank with this local rank.

    Raises ValueError before `init()`.
    """
    return job.current().place.cross_size


def cross_rank() -> int:
    """Returns this host's index among those that `cross_size` counts.

    Raises ValueError before `init()`.
    """
    return job.current().place.cross_rank


def is_homogeneous() -> bool:
    """Returns whether every host has the same number of ranks.

    Raises ValueError before `init()`.
    """
    return job.current().place.is_homogeneous


def skipped_steps() -> int:
    """Returns how many steps this process has left out under HVDBIND_CHECK_FINITE=skip."""
    return job.skipped_steps


def _feature(query: str) -> Any:
    """Answers a question about libraries for the engine that runs or would run the job."""
    if job.running:
        return job.running.engine.feature(query)
    return engines.feature(imported_frameworks, query)


def mpi_threads_supported() -> bool:
    """Returns whether several threads may call MPI. Raises ValueError unless MPI is enabled."""
    job.current()
    if not mpi_enabled():
        raise ValueError("MPI is not enabled in this job. Check mpi_enabled() first.")
    return bool(_feature("mpi_threads_supported"))


def mpi_enabled() -> bool:
    """Returns whether the job runs on MPI. Only the transport in use counts as enabled."""
    return bool(_feature("mpi_enabled"))


def gloo_enabled() -> bool:
    """Returns whether the job runs on Gloo. Only the transport in use counts as enabled."""
    return bool(_feature("gloo_enabled"))


def mpi_built() -> bool:
    """Returns whether Horovod was built with MPI, or the native engine finds mpi4py and MPI."""
    return bool(_feature("mpi_built"))


def gloo_built() -> bool:
    """Returns whether Horovod was built with Gloo, or the native engine finds torch's Gloo."""
    return bool(_feature("gloo_built"))


def nccl_built() -> int:
    """Returns the version code of Horovod's NCCL.

    It is 0 on the native engine even where that uses NCCL, because programs take it to mean that
    Adasum averages within each host.
    """
    return int(_feature("nccl_built"))


def ddl_built() -> bool:
    """Returns whether Horovod was built with DDL. It is False on the native engine."""
    return bool(_feature("ddl_built"))


def ccl_built() -> bool:
    """Returns whether Horovod was built with oneCCL. It is False on the native engine."""
    return bool(_feature("ccl_built"))


def cuda_built() -> bool:
    """Returns whether Horovod was built with CUDA. It is False on the native engine."""
    return bool(_feature("cuda_built"))


def rocm_built() -> bool:
    """Returns whether Horovod was built with ROCm. It is False on the native engine."""
    return bool(_feature("rocm_built"))


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Starts to record this rank's ops in `file_path`, as a trace for Perfetto.

    `mark_cycles` has an effect only on the Horovod engine, as ours has no cycles. Raises ValueError
    before `init()`.
    """
    job.connected().engine.start_timeline(os.fspath(file_path), mark_cycles)


def stop_timeline() -> None:
    """Ends the recording that `start_timeline` began. Raises ValueError before `init()`."""
    job.connected().engine.stop_timeline()
