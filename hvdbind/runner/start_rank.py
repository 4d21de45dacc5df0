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

from hvdbind.bootstrap import placement, settings
from hvdbind.contract.engine import Topology
from hvdbind.runner import torch_variables
from hvdbind.runner.padding import become

NO_STORE = "-"  # in place of the addresses, in an elastic job


def with_nodes(place: Topology, planned: str) -> Topology:
    """MPI does not number the hosts, and its options may have placed the ranks against the plan."""
    hosts = [entry.rpartition(":") for entry in planned.split(",")]
    names = [name.rpartition("@")[2].partition(".")[0] for name, _, _ in hosts]
    if (own := os.uname().nodename.partition(".")[0]) in names and len(names) > 1:
        return place._replace(node_rank=names.index(own), node_count=len(hosts))
    first = 0
    for node, (_, _, slots) in enumerate(hosts):
        if (place.rank - first, int(slots)) == (place.local_rank, place.local_size):
            return place._replace(node_rank=node, node_count=len(hosts))
        first += int(slots)
    return place


def main(alone: str, outward: str, planned: str, *command: str) -> None:
    place = placement.topology()
    if place.node_rank is None:
        place = with_nodes(place, planned)
    settings.adopt(torch_variables.of_rank(place))
    if outward != NO_STORE:
        address = alone if place.local_size == place.size else outward
        settings.adopt({torch_variables.ADDRESS: address})
    become(list(command))


if __name__ == "__main__":
    main(*sys.argv[1:])
