"""Gives each place in a job to only one process of a host, and shows which places are taken.

A rank holds the name of an abstract Unix socket from the start of `init()` until it leaves the job.
Nothing is sent through the socket, and the kernel frees the name when the rank dies.
"""

from __future__ import annotations

import errno
import os
import socket

from hvdbind.bootstrap.group import socket_name
from hvdbind.contract.errors import HorovodInternalError

_held: list[socket.socket] = []


def take(token: str, rank: int) -> None:
    """`rank` is as the launcher counts."""
    leave()
    _held.append(seat := socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    try:
        seat.bind(_name(token, rank))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise taken(rank) from None
        raise


def leave() -> None:
    while _held:
        _held.pop().close()


def is_taken(token: str, rank: int) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(_name(token, rank)) == 0


def taken(rank: int) -> HorovodInternalError:
    return HorovodInternalError(
        f"Another process is rank {rank} of this job already. If two jobs were started with one "
        "MASTER_PORT, their ranks may have mixed: end both, and give each a port of its own. "
        "Under a launcher, only one process of each rank may call init()."
    )


def _name(token: str, rank: int) -> str:
    return socket_name(f"{token} seat {rank}")


os.register_at_fork(after_in_child=leave)  # or the seat would stay taken while the child lives
