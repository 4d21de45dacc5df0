"""The first rank of each host starts its relay, and every rank connects to one."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Callable

from hvdbind.bootstrap.settings import StallLimits
from hvdbind.control.daemon import Daemon, endpoint_of, listen
from hvdbind.control.store import Store
from hvdbind.control.tree.client import TreeControl
from hvdbind.control.tree.layout import lay_out
from hvdbind.control.tree.uplink import RelayAddress, Tree

MODULE = "hvdbind.control.tree.server"
LONGEST_TICK_SECONDS = 0.25
SHORTEST_TICK_SECONDS = 0.01


def tick_for(limits: StallLimits) -> float:
    """So short that the ranks know whom they wait for by the time a report is due."""
    return max(SHORTEST_TICK_SECONDS, min(LONGEST_TICK_SECONDS, min(limits) / 10))


def join_tree(
    tree: Tree, hosts: Sequence[str], rank: int, address: str,
    store: Store, fetch: Callable[[str], Any], resources: ExitStack,
) -> TreeControl:  # fmt: skip
    """`address` is where other hosts reach this one. `fetch` waits for an entry of the store."""

    def relay_of(index: int | None) -> RelayAddress:
        return RelayAddress(*fetch(f"relay {index}"))

    index, node = next((i, node) for i, node in enumerate(lay_out(hosts)) if rank in node.ranks)
    if node.has_relay and rank == node.ranks[0]:
        with listen(address) as listener:
            host = socket.gethostname()
            store.publish(f"relay {index}", (host, endpoint_of(listener)))
            parent = None if node.parent is None else relay_of(node.parent)
            relay = Daemon("relay", MODULE, [listener], [tree, host, f"{node.below:x}", parent])
        resources.callback(relay.release)
    control = TreeControl(tree, relay_of(index if node.has_relay else node.parent), rank, store)
    resources.callback(control.close)
    return control
