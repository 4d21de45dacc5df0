"""How MPI ends with the process.

Finalizing waits for every rank, which would turn one rank's failure into a hang. So a rank that
fails aborts the job, and a forked child, which is no rank, does neither.
"""

from __future__ import annotations

import atexit
import os
from concurrent.futures import Future
from typing import Any

from hvdbind.bootstrap.exiting import is_failing

unfinished: dict[str, Future[Any]] = {}  # the calls that still waited when init() gave up
_must_abort = False


def end_at_exit(mpi: Any, finalize: bool) -> None:
    """`finalize` is false where mpi4py will see to that."""
    atexit.register(_end, mpi, finalize, os.getpid())


def abort_at_exit() -> None:
    global _must_abort
    _must_abort = True


def _end(mpi: Any, finalize: bool, pid: int) -> None:
    if os.getpid() != pid or "start" in unfinished:
        return
    if not mpi.Is_initialized() or mpi.Is_finalized():
        return
    if _must_abort or unfinished or is_failing():
        from mpi4py.run import set_abort_status

        set_abort_status(1)  # which takes effect once the output is flushed
    elif finalize:
        mpi.Finalize()
