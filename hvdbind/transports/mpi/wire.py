"""MPI as a wire."""

from __future__ import annotations

import atexit
import os
import sys
import time
from contextlib import suppress
from typing import Any

from hvdbind import _native
from hvdbind.transports.network.wire import Part, WireBroken

SPIN_SECONDS = 0.02  # MPI moves data only while it is being called
NAP_SECONDS = 0.0002
DRAIN_SECONDS = 0.5


class MpiWire:
    name = "mpi"

    def __init__(self, mpi: Any, comm: Any) -> None:
        self._mpi, self._comm = mpi, comm
        self._receives: list[Any] = []
        self._requests: list[Any] = []
        self._started = 0.0
        comm.Set_errhandler(mpi.ERRORS_RETURN)
        atexit.unregister(_abort_if_failing)
        atexit.register(_abort_if_failing)

    def start(self, sends: list[Part], receives: list[Part]) -> None:
        comm, view = self._comm, _native.view
        self._started = time.monotonic()
        try:
            self._receives = [
                comm.Irecv(view(at, nbytes), peer, 0) for peer, at, nbytes in receives
            ]
            self._requests = [comm.Isend(view(at, nbytes), peer, 0) for peer, at, nbytes in sends]
        except self._mpi.Exception as error:
            raise WireBroken(error) from None
        finally:
            self._requests += self._receives

    def finish(self, timeout: float) -> bool:
        give_up = time.monotonic() + timeout
        try:
            while not self._mpi.Request.Testall(self._requests):
                if (now := time.monotonic()) > give_up:
                    return False
                if now - self._started > SPIN_SECONDS:
                    time.sleep(NAP_SECONDS)
                else:
                    os.sched_yield()
        except self._mpi.Exception as error:
            raise WireBroken(error) from None
        self._requests = []
        return True

    def close(self) -> None:
        if self._mpi.Is_finalized():
            return
        if not self._requests:
            self._comm.Free()
            return
        _abort_at_exit()
        with suppress(WireBroken, self._mpi.Exception):
            for request in filter(None, self._receives):
                request.Cancel()
            self.finish(DRAIN_SECONDS)


def _abort_if_failing() -> None:
    if hasattr(sys, "last_value"):
        _abort_at_exit()


def _abort_at_exit() -> None:
    """Finalizing MPI waits for every rank, which would turn one rank's failure into a hang."""
    from mpi4py.run import set_abort_status

    set_abort_status(1)
