"""Shared memory between the ranks of one host: no MPI, no server and no network port."""

from hvdbind.transports.shm.meeting import connect

__all__ = ["connect"]
