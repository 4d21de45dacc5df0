"""From the host of each rank to its place in the job."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

from hvdbind.bootstrap import launch, settings
from hvdbind.contract.engine import Place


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


def rank_variables(hosts: Sequence[str]) -> list[dict[str, str]]:
    """What a launcher tells each rank about its place."""
    nodes = list(dict.fromkeys(hosts))
    outer = launch.fingerprints(settings.environment()) or "none"
    return [
        {
            **{f"HOROVOD_{field.upper()}": str(n) for field, n in zip(Place._fields[:6], place)},
            "HOROVOD_HOSTNAME": host,
            "HVDBIND_NODE_RANK": str(nodes.index(host)),
            "HVDBIND_NODE_COUNT": str(len(nodes)),
            launch.OUTER: outer,
        }
        for host, place in zip(hosts, places(hosts))
    ]
