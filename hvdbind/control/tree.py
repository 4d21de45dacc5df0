"""Which hosts have a relay, who reports to which, and how a rank finds its own."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Callable, NamedTuple

from hvdbind._native import FAN_OUT
from hvdbind.bootstrap.settings import StallLimits
from hvdbind.contract.ops import mask_of
from hvdbind.control import relay
from hvdbind.control.daemon import Daemon, endpoint_of, listen
from hvdbind.control.relay import RelayAddress, Tree
from hvdbind.control.store import Store

LONGEST_TICK_SECONDS = 0.25
SHORTEST_TICK_SECONDS = 0.01


class Node(NamedTuple):
    """A host."""

    ranks: list[int]
    below: int  # its ranks and those of the hosts under it
    parent: int | None  # an index

    @property
    def has_relay(self) -> bool:
        """Not if there is nothing to merge. Its one rank then reports to the parent's."""
        return self.parent is None or self.below != 1 << self.ranks[0]


def lay_out(hosts: Sequence[str]) -> list[Node]:
    """Takes each rank's host. The nodes form the heap that csrc/control/tree.h describes."""
    by_host: dict[str, list[int]] = {}
    for rank, host in enumerate(hosts):
        by_host.setdefault(host, []).append(rank)
    ranks = list(by_host.values())
    below = list(map(mask_of, ranks))
    parents = [(index - 1) // FAN_OUT for index in range(len(ranks))]
    for index in range(len(ranks) - 1, 0, -1):
        below[parents[index]] |= below[index]
    return list(map(Node, ranks, below, [None, *parents[1:]]))


def tick_for(limits: StallLimits) -> float:
    """So short that the ranks know whom they wait for by the time a report is due."""
    return max(SHORTEST_TICK_SECONDS, min(LONGEST_TICK_SECONDS, min(limits) / 10))


def join_tree(
    tree: Tree, hosts: Sequence[str], rank: int, address: str,
    store: Store, fetch: Callable[[str], Any], resources: ExitStack,
) -> tuple[str, socket.socket]:  # fmt: skip
    """Returns the host of this rank's relay, and a connection to it. A host's first rank starts it.

    `address` is where other hosts reach this one. `fetch` waits for an entry of the store.
    """

    def relay_of(index: int | None) -> RelayAddress:
        return RelayAddress(*fetch(f"relay {index}"))

    index, node = next((i, node) for i, node in enumerate(lay_out(hosts)) if rank in node.ranks)
    if node.has_relay and rank == node.ranks[0]:
        with listen(address) as listener:
            host = socket.gethostname()
            store.publish(f"relay {index}", (host, endpoint_of(listener)))
            parent = None if node.parent is None else relay_of(node.parent)
            arguments = [tree, host, f"{mask_of(node.ranks):x}", f"{node.below:x}", parent]
            resources.callback(Daemon("relay", relay.__name__, [listener], arguments).release)
    own = relay_of(index if node.has_relay else node.parent)
    return own.host, relay.connect(tree, own, 1 << rank)
