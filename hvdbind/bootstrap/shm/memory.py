"""The file that a host's ranks share, and how a rank maps it."""

from __future__ import annotations

import os
import tempfile
from contextlib import suppress
from typing import IO

from hvdbind import _native
from hvdbind.bootstrap import settings
from hvdbind.bootstrap.cores import usable_cores
from hvdbind.contract.errors import HorovodInternalError

FOLDER = "/dev/shm"
MOST_RANKS = 512  # MAX_RANKS in csrc/arena.h
SPIN_SECONDS = 200e-6  # a few times the cost of sleeping and being woken
THROTTLED_SPIN_SECONDS = 20e-6


def check_room(size: int) -> None:
    if size > MOST_RANKS:
        raise HorovodInternalError(
            f"One host has {size} ranks, and its shared memory takes at most {MOST_RANKS}. Spread "
            f"them over more hosts, or set {settings.ENGINE} to gloo or mpi and "
            f"{settings.HIERARCHICAL} to 0."
        )


def create_file(size: int) -> int:
    """Where FOLDER is full, read-only or missing, the file belongs to no file system."""
    nbytes = _native.arena_bytes(size)
    try:
        return _reserve(tempfile.TemporaryFile(dir=FOLDER), nbytes)
    except OSError as error:
        with suppress(OSError):
            return _reserve(open(_native.memory_file(), "r+b"), nbytes)
        raise HorovodInternalError(
            f"Cannot reserve {nbytes / 2**20:.1f} MiB in {FOLDER} for {size} ranks: "
            f"{error.strerror}. Free some space there or enlarge it (Docker: --shm-size)."
        ) from error


def _reserve(file: IO[bytes], nbytes: int) -> int:
    with file:
        os.fchmod(file.fileno(), 0o600)
        os.posix_fallocate(file.fileno(), 0, nbytes)  # running out later would be a SIGBUS
        return os.dup(file.fileno())


def open_arena(fd: int, rank: int, size: int) -> _native.Arena:
    os.set_inheritable(fd, False)
    cores = usable_cores()
    crowded = size > cores
    # Under a CPU quota a rank that yields keeps its core, and uses up its peers' time.
    throttled = crowded and cores < len(os.sched_getaffinity(0))
    spin_seconds = THROTTLED_SPIN_SECONDS if throttled else SPIN_SECONDS
    return _native.Arena(fd, rank, size, crowded, spin_seconds)
