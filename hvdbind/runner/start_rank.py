"""The script that gives torchrun's variables to a rank of mpiexec or horovodrun.

Only that launcher knows where the ranks have landed. So the arguments are the store's address for a
job on one host and for one on several, the planned hosts as in `a:2,b:1`, and the command that this
becomes. Like `start_agent.py`, it runs without site-packages.
"""

from __future__ import annotations

import os
import sys
import types

if __name__ == "__main__":
    package = sys.modules["hvdbind"] = types.ModuleType("hvdbind")
    package.__path__ = [os.path.dirname(os.path.dirname(__file__))]

from hvdbind.bootstrap import settings
from hvdbind.bootstrap.launch import Launch
from hvdbind.contract.engine import Topology
from hvdbind.runner import torch_variables
from hvdbind.runner.padding import become

NO_STORE = "-"  # in place of the addresses, in an elastic job


def own_place(planned: str) -> Topology:
    """What the launcher has said, and the plan for what it has not."""
    launch, hosts = settings.launch(), [entry.rpartition(":") for entry in planned.split(",")]
    slots = [int(count) for _, _, count in hosts]
    node, nodes = launch.node_rank, launch.node_count
    if launch.size and launch.local_size == launch.size:
        node, nodes = 0, 1
    elif node is None:
        node = _node(launch, [name.partition(".")[0] for name, _, _ in hosts], slots)
        nodes = None if node is None else len(hosts)
    size = launch.size or sum(slots)
    return Topology(launch.rank or 0, size, launch.local_rank, launch.local_size, node, nodes)


def _node(launch: Launch, names: list[str], slots: list[int]) -> int | None:
    """MPI does not number the hosts, and its options may have placed the ranks against the plan."""
    if (own := os.uname().nodename.partition(".")[0]) in names and len(names) > 1:
        return names.index(own)
    local_rank = launch.rank or 0
    for node, count in enumerate(slots):
        if (local_rank, count) == (launch.local_rank, launch.local_size):
            return node
        local_rank -= count
    return None


def main(alone: str, outward: str, planned: str, *command: str) -> None:
    place = own_place(planned)
    settings.adopt(torch_variables.of_rank(place))
    if outward != NO_STORE:
        address = alone if place.local_size == place.size else outward
        settings.adopt({torch_variables.ADDRESS: address})
    become(list(command))


if __name__ == "__main__":
    main(*sys.argv[1:])
