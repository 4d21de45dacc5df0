"""A relay's process, and how to connect to it. Python admits peers, and the core does the rest.

Masks of ranks go as hexadecimal text, since Python refuses to parse very long decimal numbers.
"""

from __future__ import annotations

import json
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any, NamedTuple

from hvdbind import _native
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.ops import name_mask
from hvdbind.control import links

RETRY_SECONDS = 0.01


class Tree(NamedTuple):
    """What all of a job's relays have in common."""

    job: str
    secret: str
    size: int
    tick_seconds: float
    link_seconds: float


class RelayAddress(NamedTuple):
    host: str
    endpoint: str


def connect(tree: Tree, relay: RelayAddress, ranks: int, own_host: str = "") -> socket.socket:
    """`ranks` are those that depend on this link. Only a relay gives `own_host`."""
    patience = max(tree.link_seconds, links.HANDSHAKE_SECONDS)  # it may still be starting
    try:
        connection = links.connect(relay.endpoint, tree.secret, patience)
        links.send_frame(connection, json.dumps([tree.job, f"{ranks:x}", own_host]).encode())
    except OSError as error:
        raise HorovodInternalError(
            f"{socket.gethostname()} cannot reach the relay on {relay.host} at {relay.endpoint} "
            f"({error.strerror or error}). If no error of the relay's is above, check the "
            "firewall, or name an interface with --network-interface or HOROVOD_GLOO_IFACE."
        ) from None
    links.watch_link(connection, tree.link_seconds)
    return connection


def main(
    listeners: list[socket.socket], fields: list[Any], host: str, own_ranks: str, below: str,
    parent: list[str] | None,
) -> None:  # fmt: skip
    (listener,), tree, above = listeners, Tree(*fields), parent and RelayAddress(*parent)
    try:
        uplink = connect(tree, above, int(below, 16), host).detach() if above else -1
    except HorovodInternalError as error:
        sys.exit(str(error))
    place = tree.size, int(own_ranks, 16), int(below, 16), tree.tick_seconds
    relay = _native.Relay(*place, above.host if above else None, uplink)
    threading.Thread(target=_accept, args=[listener, tree, relay], daemon=True).start()
    threading.Thread(target=_await_release, args=[relay], daemon=True).start()
    while True:
        state = relay.run()
        for fault in state.complaints:
            peer = name_mask(fault.ranks) if fault.ranks else "its parent"
            print(f"a record from {peer} was not valid: {fault.text}.", file=sys.stderr, flush=True)
        if state.has_ended:
            return
        if state.has_met_all:
            links.close(listener)


def _await_release(relay: _native.Relay) -> None:
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as unlocked:
        unlocked.read()
    relay.release()


def _accept(listener: socket.socket, tree: Tree, relay: _native.Relay) -> None:
    while listener.fileno() >= 0:
        with suppress(OSError, RuntimeError):  # strangers may have used up descriptors or threads
            connection, _ = listener.accept()
            threading.Thread(target=_greet, args=[connection, tree, relay], daemon=True).start()
            continue
        time.sleep(RETRY_SECONDS)


def _greet(connection: socket.socket, tree: Tree, relay: _native.Relay) -> None:
    """In a thread of its own, so that a stranger who says nothing delays nobody."""
    with connection, suppress(OSError, ValueError, TypeError):
        links.admit(connection, tree.secret)
        job, ranks, host = json.loads(links.receive_frame(connection))
        if job == tree.job:
            # No time limit: a rank that is busy leaves its window full for as long as it likes.
            links.keep_alive(connection, tree.link_seconds)
            relay.admit(connection.detach(), int(ranks, 16), host)
