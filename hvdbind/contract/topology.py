"""Where a process stands, by its launcher's word alone."""

from __future__ import annotations

from typing import NamedTuple

from hvdbind.contract import settings


class Topology(NamedTuple):
    """None marks what the launcher leaves unsaid, such as the nodes of an mpirun across hosts."""

    rank: int
    size: int
    local_rank: int | None
    local_size: int | None
    node_rank: int | None
    node_count: int | None


def topology() -> Topology:
    """Works before `init()` and in a rank's child processes, and never communicates."""
    launch = settings.launch()
    if launch.rank is None or launch.size is None:
        raise RuntimeError(
            f"{launch.launcher} has not said how many ranks there are. "
            "Call hvd.init(), then hvd.rank() and hvd.size()."
        )
    nodes = (0, 1) if launch.local_size == launch.size else (launch.node_rank, launch.node_count)
    return Topology(launch.rank, launch.size, launch.local_rank, launch.local_size, *nodes)
