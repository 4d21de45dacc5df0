"""The rendezvous across hosts: ranks find the coordinator, and through it each other."""

from __future__ import annotations

import json
import os
import socket
from collections import Counter
from concurrent import futures
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from hvdbind import _native
from hvdbind.bootstrap import settings, shm
from hvdbind.bootstrap.group import (
    UNSTATED,
    Group,
    InitStallCheck,
    Terms,
    check_terms,
    failed_on,
    in_thread,
)
from hvdbind.bootstrap.host import addresses, this_host
from hvdbind.bootstrap.launch import CoordinatorAddress, Launch
from hvdbind.bootstrap.placement import places
from hvdbind.contract.engine import Place
from hvdbind.control import links
from hvdbind.control.daemon import CoordinatorProcess
from hvdbind.control.relay import Tree
from hvdbind.control.store import Connection, Store
from hvdbind.control.tree import join_tree, tick_for
from hvdbind.engines.native.link_speeds import measure_links
from hvdbind.status import monitor, posting
from hvdbind.transports.carrier import Carrier, Library
from hvdbind.transports.mpi import MpiLibrary

if TYPE_CHECKING:
    from hvdbind.bootstrap.mpi import World

POLL_SECONDS = 0.05
ECHO_SECONDS = 2.0
ABANDON_SECONDS = 0.2
SILENT_COORDINATOR = "the job's coordinator, which is stopped or overloaded"

Share = Callable[[bytes], bytes]  # gives every rank what rank 0 passes


class Network(NamedTuple):
    """What a rank has once the rendezvous is over. The core reads the fields that it needs."""

    place: Place
    hosts: list[int]  # the number of each rank's host, in the order of their first ranks
    address: str  # where the other ranks can reach this host
    secret: str
    relay_socket: socket.socket
    relay_host: str
    tick_seconds: float
    carrier: Carrier
    fusion_bytes: int
    arena: _native.Arena | None
    link_speeds: dict[int, float]  # in bytes a second, to a few ranks of other hosts

    @property
    def link(self) -> int:
        return self.relay_socket.fileno()

    def close(self) -> None:
        self.carrier.close()
        links.close(self.relay_socket)


class _PeerInfo(NamedTuple):
    """What each rank tells the others. Rank 0's settings hold for all."""

    host: str
    pid: int
    own_address: str
    coordinator_address: str
    fusion_bytes: int
    hierarchical: bool
    tick_seconds: float
    wants_report: bool


def connect(
    name: str, launch: Launch, group: Group, world: World | None, hierarchical: bool, terms: Terms
) -> Network:
    if group.one_host and not world:
        shm.compare_terms(group, terms)
    if name == "gloo":
        from hvdbind.bootstrap import torch_store
        from hvdbind.transports import gloo

    with ExitStack() as resources, ExitStack() as on_failure, ExitStack() as rendezvous:
        share: Share = world.share if world else partial(torch_store.share, group, rendezvous)
        coordinator = launch.coordinator or _start_coordinator(group, share, resources)
        connection = Connection(
            coordinator, group.token, group.rank, group.size, settings.link_seconds()
        )
        store = Store(connection)
        on_failure.callback(store.close)
        if not group.one_host:
            is_shared = bool(launch.coordinator)
            monitor.join(
                connection.endpoint, coordinator.secret, is_shared, settings.link_seconds()
            )
        stall_check = InitStallCheck(group)
        if group.rank:
            stall_check.defer()
        fetch = partial(_fetch, store, group, stall_check)
        peer = this_host(), os.getpid(), connection.own_address, connection.coordinator_address
        choices = settings.fusion_bytes(), hierarchical, tick_for(settings.stall_limits())
        own = _PeerInfo(*peer, *choices, settings.wants_report())
        peers = _meet(store, fetch, group, terms, own)
        address, hosts = _own_address(peers, group.rank), [peer.host for peer in peers]
        if hosts.index(own.host) == group.rank:
            posting.post(roster=[(peer.host.rsplit(" ", 3)[0], peer.pid) for peer in peers])
        if peers[0].hierarchical:
            shm.check_room(max(Counter(hosts).values()))
        tick, link_seconds = peers[0].tick_seconds, settings.link_seconds()
        tree = Tree(group.token, coordinator.secret, group.size, tick, link_seconds)
        relay_host, link = join_tree(tree, hosts, group.rank, address, store, fetch, resources)
        on_failure.callback(links.close, link)

        library: Library
        check = partial(_check_peers, store, group, stall_check)
        if world and name == "mpi":
            library = MpiLibrary(world)
        else:
            library = _set_up_aside(
                partial(gloo.GlooLibrary, group.rank, group.size, address, store.publish, fetch),
                check,
            )
        resources.callback(library.close)
        speeds = measure_links(library, hosts, group.rank, check) if peers[0].wants_report else {}
        arena = _share_memory(group, hosts) if peers[0].hierarchical else None
        on_failure.pop_all()
        carrier = Carrier(library, store, group.rank, resources.pop_all())
    numbers = {host: number for number, host in enumerate(dict.fromkeys(hosts))}
    return Network(
        places(hosts)[group.rank], [numbers[host] for host in hosts], address, coordinator.secret,
        link, relay_host, tick, carrier, peers[0].fusion_bytes, arena, speeds,
    )  # fmt: skip


def _start_coordinator(group: Group, share: Share, resources: ExitStack) -> CoordinatorAddress:
    """Where the launcher has none, rank 0 starts it. A secret that the user set is not sent."""
    preset, offer = settings.secret(), ("", "")
    if group.rank == 0:
        listening = addresses(settings.interfaces(), group.one_host)
        coordinator = CoordinatorProcess(listening, settings.link_seconds(), preset)
        resources.callback(coordinator.release)
        offer = coordinator.address.endpoints, "" if preset else coordinator.address.secret
    endpoints, secret = json.loads(share(json.dumps(offer).encode()))
    return CoordinatorAddress(endpoints, preset or secret)  # anyone could have made the offer


def _meet(
    store: Store, fetch: Callable[[str], Any], group: Group, terms: Terms, own: _PeerInfo
) -> list[_PeerInfo]:
    """Waits for every rank, and reads what they say only if their terms are ours."""
    store.publish(f"terms {group.rank}", terms)
    store.publish(f"peer {group.rank}", tuple(own))
    said = [fetch(f"peer {rank}") for rank in range(group.size)]
    stated = (store.entries.get(f"terms {rank}", UNSTATED) for rank in range(group.size))
    check_terms(dict(zip(group.launched, stated)))
    return [_PeerInfo(*fields) for fields in said]


def _fetch(store: Store, group: Group, stall_check: InitStallCheck, key: str) -> Any:
    while True:
        store.wait_for(lambda: key in store.entries or store.gone, POLL_SECONDS)
        if key in store.entries:
            return store.entries[key]
        _check_peers(store, group, stall_check)


def _check_peers(store: Store, group: Group, stall_check: InitStallCheck) -> None:
    """Raises if the job can no longer form, and reports a long wait."""
    store.check()
    if store.gone:
        raise failed_on(group.launched[store.gone[0]])
    absent = [rank for rank in range(group.size) if f"peer {rank}" not in store.entries]
    if group.rank in absent:
        stall_check.check_limits(SILENT_COORDINATOR)
    else:
        awaited = absent or set(range(group.size)) - {group.rank}
        stall_check.check_on(awaited, claim=partial(_claim_report, store, group.rank))


def _set_up_aside(set_up: Callable[[], Library], check: Callable[[], None]) -> Library:
    """In a thread that can be left behind, as Gloo waits minutes for a rank that has died."""
    outcome = in_thread(set_up, "Gloo set-up")

    def discard(_: object) -> None:
        if not outcome.exception():
            outcome.result().close()

    try:
        while not futures.wait([outcome], POLL_SECONDS).done:
            check()
    except BaseException:
        outcome.add_done_callback(discard)
        # A thread that leaves Gloo while Python exits aborts the process.
        futures.wait([outcome], ABANDON_SECONDS)
        raise
    return outcome.result()


def _claim_report(store: Store, rank: int) -> bool:
    """Any rank may be stopped, so each one that waits claims the report, and the first makes it."""
    own = f"stall {rank}"
    store.publish(own, None)
    store.wait_for(lambda: own in store.entries, ECHO_SECONDS)
    return next((key for key in list(store.entries) if key.startswith("stall ")), own) == own


def _own_address(peers: list[_PeerInfo], rank: int) -> str:
    """The one by which this host reached the coordinator or, if that runs here, was reached."""
    if wanted := settings.interfaces():
        return addresses(wanted)[0]
    if peers[rank].own_address != peers[rank].coordinator_address:
        return peers[rank].own_address
    from_afar = (
        peer.coordinator_address for peer in peers if peer.own_address != peer.coordinator_address
    )
    return next(from_afar, peers[rank].own_address)


def _share_memory(group: Group, hosts: list[str]) -> _native.Arena | None:
    if len(set(hosts)) == group.size:
        return None
    home = [rank for rank, host in enumerate(hosts) if host == hosts[group.rank]]
    launched, token = tuple(group.launched[rank] for rank in home), f"{group.token} {home}"
    local = Group(home.index(group.rank), launched, token, True, group.agent)
    return shm.connect(local, terms={})  # the whole job has compared them
