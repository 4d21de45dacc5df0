"""MPI through mpi4py, which is the rendezvous under mpirun and srun.

This starts MPI, finds out who is in the job, and ends MPI with the process. It also warns a program
whose own MPI calls would see only one rank. mpi4py is imported only once a job needs it.
"""

from __future__ import annotations

import atexit
import ctypes
import hashlib
import importlib.util
import json
import logging
import os
import secrets
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent import futures
from functools import cache, partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable

from hvdbind.bootstrap import settings
from hvdbind.bootstrap.group import (
    UNSTATED,
    Group,
    InitStallCheck,
    NoTransport,
    Terms,
    check_terms,
    choose_members,
    in_thread,
    is_seat_taken,
    reporting_delay,
    take_seat,
)
from hvdbind.bootstrap.host import is_failing, this_host
from hvdbind.bootstrap.launch import Launch
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.ops import name_ranks

Ranks = tuple[int, ...]

POLL_SECONDS = 0.05
_LAUNCHER_REMEDIES = {
    "srun": "Pass srun --mpi=pmix or --mpi=pmi2, whichever that MPI was built for. "
    "On one node, --mpi=none does without MPI.",
    "mpirun": "Use the mpirun of that MPI, or set MPI4PY_LIBMPI to the library of this one.",
}
_MPI_MODULE = "mpi4py.MPI"
_VENDOR_SCRIPT = """
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
print(MPI.get_vendor()[0])
"""

_log = logging.getLogger("hvdbind")
_unfinished: dict[str, futures.Future[Any]] = {}  # the calls that still waited when init() gave up
_must_abort = False
_watching_import = False


@cache
def has_mpi() -> bool:
    """Whether mpi4py and an MPI library are installed. Neither is loaded here to find out."""
    return _MPI_MODULE in sys.modules or bool(mpi_vendor(settings.environment()))


def mpi_vendor(variables: Mapping[str, str]) -> str:
    """The maker of the library that mpi4py loads, or nothing if either of them is missing."""
    if not importlib.util.find_spec("mpi4py"):
        return ""
    command = [sys.executable, "-c", _VENDOR_SCRIPT]
    return subprocess.run(command, env=variables, capture_output=True, text=True).stdout.strip()


class World:
    """Works on a communicator of its own, so that its messages never meet the user's."""

    def __init__(self, launch: Launch, comm: Any, terms_for: Callable[[bool], Terms]) -> None:
        """`terms_for` takes whether all ranks are on one host."""
        self._launch = launch
        self._stall_check = InitStallCheck()
        if launch.neighbours and launch.job and launch.rank is not None:
            take_seat(launch.job, launch.rank)  # so that its neighbours know it has come
        self.mpi = self._start()
        self._comm = self._own_communicator(comm)
        one_host = len(set(self._gather(hashlib.sha256(this_host().encode()).hexdigest()))) == 1
        launched = comm if comm and isinstance(comm, tuple) else tuple(range(self._comm.size))
        stated = self._gather(terms_for(one_host))
        check_terms({r: s if isinstance(s, dict) else UNSTATED for r, s in zip(launched, stated)})
        token = self.share(secrets.token_hex(16).encode()).decode()
        self.group = Group(self._comm.rank, launched, token, one_host)

    def _start(self) -> Any:
        mpi = _import_mpi(self._launch)
        if "start" in _unfinished or not mpi.Is_initialized():
            self._await("start", partial(_initialize, mpi))
        _check_world(mpi, self._launch)
        return mpi

    def _own_communicator(self, comm: Any) -> Any:
        world = self.mpi.COMM_WORLD
        if comm and isinstance(comm, tuple):
            members = choose_members(world.rank, world.size, comm)
            make = partial(world.Create_group, world.group.Incl(members))
        else:
            make = (comm if hasattr(comm, "Dup") else world).Dup
        if self.mpi.Query_thread() >= self.mpi.THREAD_SERIALIZED:
            return self._await("communicator", make)
        with reporting_delay("in MPI"):  # the program has started MPI for one thread only
            return make()

    def _await(self, name: str, call: Callable[[], Any]) -> Any:
        """Makes a call that waits for the other ranks, and applies the stall limits to it.

        MPI cannot take such a call back, so the next `init()` goes on waiting for the same one.
        """
        if name not in _unfinished:
            _unfinished[name] = in_thread(call, "MPI set-up")
        while not futures.wait([_unfinished[name]], POLL_SECONDS).done:
            self._stall_check.check_limits(self._awaited())
        return _unfinished.pop(name).result()

    def _awaited(self) -> str:
        """MPI does not say. Where the launcher lists this host's ranks, their seats do."""
        job, neighbours = self._launch.job, self._launch.neighbours
        if absent := [rank for rank in neighbours if job and not is_seat_taken(job, rank)]:
            return f"{name_ranks(absent)}, in MPI"
        others = "a rank on another host" if job and neighbours else "another rank"
        return f"{others}, in MPI. Look for one that has failed or hangs before its init()"

    def _gather(self, value: Any) -> list[Any]:
        """As JSON: mpi4py's own `allgather` would unpickle."""
        import numpy as np  # which `import hvdbind` does not load

        own = json.dumps(value).encode()
        lengths = np.empty(self._comm.size, np.int64)
        self._comm.Allgather(np.array([len(own)], np.int64), lengths)
        gathered = np.empty(lengths.sum(), np.uint8)
        self._comm.Allgatherv(np.frombuffer(own, np.uint8), [gathered, lengths.tolist()])
        return [json.loads(part.tobytes()) for part in np.split(gathered, lengths.cumsum()[:-1])]

    def share(self, value: bytes) -> bytes:
        return bytes.fromhex(self._gather(value.hex() if self._comm.rank == 0 else "")[0])

    def translate(self, sets: Sequence[Any]) -> tuple[list[Ranks], list[Ranks]]:
        """Our sets as ranks, and everyone's: after a Split each rank passes only its own part."""
        own = [entry if isinstance(entry, tuple) else self._ranks_of(entry) for entry in sets]
        if all(isinstance(entry, tuple) for entry in sets):
            return own, own
        by_position = zip(*self._gather(own))
        return own, list(dict.fromkeys(tuple(ranks) for same in by_position for ranks in same))

    def _ranks_of(self, comm: Any) -> Ranks:
        ranks = self.mpi.Group.Translate_ranks(comm.group, None, self._comm.group)
        if self.mpi.UNDEFINED in ranks:
            raise ValueError("A process set's communicator has ranks that are outside the job.")
        return tuple(sorted(ranks))

    def release(self) -> None:
        """For a job that needed MPI only for the rendezvous."""
        self._comm.Free()

    def communicator_for_data(self) -> Any:
        if self.mpi.Query_thread() < self.mpi.THREAD_MULTIPLE:
            raise HorovodInternalError(
                "MPI was started without MPI_THREAD_MULTIPLE, which async collectives need. "
                "Leave mpi4py.rc.thread_level at its default, or set HVDBIND_ENGINE=gloo."
            )
        return self._comm


def _import_mpi(launch: Launch) -> Any:
    first_to_import = _MPI_MODULE not in sys.modules
    need = f"{launch.launcher} started {launch.size or 'several'} ranks, and connecting them takes"
    try:
        import mpi4py
    except ImportError as error:
        raise NoTransport(
            f"{need} mpi4py and an MPI library ({error}). Run: pip install mpi4py"
        ) from None
    if first_to_import:  # starting MPI on import would hold up other threads
        mpi4py.rc(initialize=False, finalize=False)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        tried = "; ".join(str(error).splitlines())
        raise NoTransport(
            f"{need} an MPI library. mpi4py is installed, but finds none ({tried}). Load your "
            "cluster's MPI module, set MPI4PY_LIBMPI to its libmpi.so, or `pip install mpich`."
        ) from None
    if MPI.Is_finalized():
        raise HorovodInternalError("MPI has been finalized, and cannot start again.")
    _end_at_exit(MPI, finalize=first_to_import)
    return MPI


def _initialize(mpi: Any) -> None:
    """As mpi4py's `Init_thread`, which would hold the GIL until the last rank has come."""
    start = getattr(ctypes.CDLL(mpi.__file__), "MPI_Init_thread", None)
    if start is None:  # the library is linked into mpi4py, and its names are hidden
        mpi.Init_thread(mpi.THREAD_MULTIPLE)
        return
    if code := start(None, None, mpi.THREAD_MULTIPLE, ctypes.byref(ctypes.c_int())):
        raise HorovodInternalError(f"MPI could not start: MPI_Init_thread has returned {code}.")
    if sys.modules["mpi4py"].rc.errors == "exception":
        for comm in (mpi.COMM_SELF, mpi.COMM_WORLD):
            comm.Set_errhandler(mpi.ERRORS_RETURN)


def _check_world(mpi: Any, launch: Launch) -> None:
    """An MPI that does not know the launcher makes a world of one for each rank, in silence."""
    world = mpi.COMM_WORLD
    unconfirmed = launch.size is None and world.size == 1
    # MPICH and its relatives number the application only if a launcher started it.
    unlaunched = unconfirmed and world.Get_attr(mpi.APPNUM) is None
    remedy = _LAUNCHER_REMEDIES.get(launch.launcher, "Start the job with mpirun or `hvdrun --mpi`.")
    finding = f"{mpi.get_vendor()[0]}, which mpi4py uses, found {world.size}"
    if unlaunched or (launch.size != 1 and not launch.fits(world.size)):
        raise NoTransport(
            f"{launch.launcher} started {launch.size or 'several'} ranks, but {finding}. {remedy}"
        )
    if unconfirmed:
        _log.warning(
            f"hvdbind: the launcher has not said how many ranks it started, and {finding}. "
            f"If there are more: {remedy}"
        )


def _end_at_exit(mpi: Any, finalize: bool) -> None:
    """`finalize` is false where mpi4py will see to that."""
    atexit.register(_finalize_or_abort, mpi, finalize, os.getpid())


def abort_at_exit() -> None:
    global _must_abort
    _must_abort = True


def _finalize_or_abort(mpi: Any, finalize: bool, pid: int) -> None:
    """Finalizing waits for every rank, which would turn one rank's failure into a hang.

    So a rank that fails aborts the job, and a forked child, which is no rank, does neither.
    """
    if os.getpid() != pid or "start" in _unfinished:
        return
    if not mpi.Is_initialized() or mpi.Is_finalized():
        return
    if _must_abort or _unfinished or is_failing():
        from mpi4py.run import set_abort_status

        set_abort_status(1)  # which takes effect once the output is flushed
    elif finalize:
        mpi.Finalize()


def warn_of_lone_world(launch: Launch) -> None:
    """Warns once, now or when the program imports mpi4py, if COMM_WORLD does not hold the job.

    Only MPI's launchers connect COMM_WORLD. Under any other, each rank has a world of its own, and
    a program that divides its work by mpi4py's rank and size goes wrong without an error.
    """
    global _watching_import
    if _watching_import or launch.offers_mpi:
        return
    _watching_import = True
    if module := sys.modules.get(_MPI_MODULE):
        _warn_if_lone(module, launch)
    else:
        sys.meta_path.insert(0, _ImportWatcher(launch))


def _warn_if_lone(mpi: Any, launch: Launch) -> None:
    if mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size == launch.size:
        return
    _log.warning(
        "hvdbind: this program imports mpi4py, whose COMM_WORLD does not hold the %d ranks that %s "
        "started. If it uses MPI itself, start it with `hvdrun --mpi`, mpirun or "
        "`srun --mpi`.",
        launch.size,
        launch.launcher,
    )


class _ImportWatcher:
    """Leaves the finding to the other finders, and runs the check once the module has loaded."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _MPI_MODULE:
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_check(module: ModuleType) -> None:
                execute(module)
                _warn_if_lone(module, self._launch)

            spec.loader.exec_module = execute_and_check  # type: ignore[method-assign]
        return spec
