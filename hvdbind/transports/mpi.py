"""MPI's sends and receives."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from itertools import repeat
from typing import Any

from hvdbind.bootstrap.mpi import World, abort_at_exit
from hvdbind.transports.carrier import LibraryError, Part

SPIN_SECONDS = 0.02  # MPI moves data only while it is being called
TESTS_IN_A_ROW = 32  # each of which may move only a few KiB
NAP_SECONDS = 0.0002
DRAIN_SECONDS = 0.5


class MpiLibrary:
    def __init__(self, world: World) -> None:
        self._mpi, self._comm = world.mpi, world.communicator_for_data()
        self._receives: list[Any] = []
        self._requests: list[Any] = []
        self._started = 0.0
        self._comm.Set_errhandler(self._mpi.ERRORS_RETURN)

    def start(self, sends: list[Part], receives: list[Part]) -> None:
        self._started = time.monotonic()
        try:
            self._receives = [self._comm.Irecv(memory, peer, 0) for peer, memory in receives]
            self._requests = [self._comm.Isend(memory, peer, 0) for peer, memory in sends]
        except self._mpi.Exception as error:
            raise LibraryError(error) from None
        finally:
            self._requests += self._receives

    def finish(self, timeout: float) -> bool:
        give_up = time.monotonic() + timeout
        try:
            while not any(map(self._mpi.Request.Testall, repeat(self._requests, TESTS_IN_A_ROW))):
                if (now := time.monotonic()) > give_up:
                    return False
                if now - self._started > SPIN_SECONDS:
                    time.sleep(NAP_SECONDS)
                else:
                    os.sched_yield()
        except self._mpi.Exception as error:
            raise LibraryError(error) from None
        self._requests = []
        return True

    def close(self) -> None:
        if self._mpi.Is_finalized():
            return
        if not self._requests:
            self._comm.Free()
            return
        abort_at_exit()
        with suppress(LibraryError, self._mpi.Exception):
            for request in filter(None, self._receives):
                request.Cancel()
            self.finish(DRAIN_SECONDS)
