"""A rank's place in the job, from the host of each rank or from its launcher's word alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

from hvdbind.bootstrap import settings
from hvdbind.bootstrap.launch import OUTER, fingerprints
from hvdbind.contract.engine import Place, Topology


def places(hosts: Sequence[Hashable]) -> list[Place]:
    """As in Horovod, a cross rank counts only the hosts that have a rank of that local rank."""
    sizes = Counter(hosts)
    counted: Counter[Hashable] = Counter()
    lanes: Counter[int] = Counter()
    homogeneous = len(set(sizes.values())) == 1
    result = []
    for rank, host in enumerate(hosts):
        local = counted[host]
        across = sum(size > local for size in sizes.values())
        result.append(
            Place(rank, len(hosts), local, sizes[host], lanes[local], across, homogeneous)
        )
        counted[host] += 1
        lanes[local] += 1
    return result


def topologies(hosts: Sequence[str]) -> list[Topology]:
    nodes = {host: node for node, host in enumerate(dict.fromkeys(hosts))}
    return [
        Topology(own.rank, own.size, own.local_rank, own.local_size, nodes[host], len(nodes))
        for host, own in zip(hosts, places(hosts))
    ]


def rank_variables(hosts: Sequence[str]) -> list[dict[str, str]]:
    """What a launcher tells each rank about its place."""
    nodes = list(dict.fromkeys(hosts))
    outer = fingerprints(settings.environment()) or "none"
    return [
        {
            **{f"HOROVOD_{field.upper()}": str(n) for field, n in zip(Place._fields[:6], place)},
            "HOROVOD_HOSTNAME": host,
            "HVDBIND_NODE_RANK": str(nodes.index(host)),
            "HVDBIND_NODE_COUNT": str(len(nodes)),
            OUTER: outer,
        }
        for host, place in zip(hosts, places(hosts))
    ]


def topology() -> Topology:
    """Returns this process's place in the job as a `Topology`, from the launcher's variables.

    It works before `init()` and in a rank's child processes, and never communicates. A value that
    the launcher does not give is None, such as the node count of an mpirun across hosts. Raises
    ValueError if the variables contradict each other.
    """
    launch = settings.checked_launch()
    if launch.rank is None or launch.size is None:
        raise RuntimeError(
            f"{launch.launcher} has not said how many ranks there are. "
            "Call hvd.init(), then hvd.rank() and hvd.size()."
        )
    nodes = (0, 1) if launch.local_size == launch.size else (launch.node_rank, launch.node_count)
    return Topology(launch.rank, launch.size, launch.local_rank, launch.local_size, *nodes)
