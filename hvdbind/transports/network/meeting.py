"""How ranks on several hosts find the hub and each other."""

from __future__ import annotations

import json
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from hvdbind.contract import settings
from hvdbind.contract.engine import Place
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.launch import HubAddress, Launch
from hvdbind.contract.placement import places
from hvdbind.contract.transport import Mover
from hvdbind.hub.client import Connection
from hvdbind.hub.interfaces import addresses, this_host
from hvdbind.hub.process import HubProcess
from hvdbind.transports import shm
from hvdbind.transports.network.direct import Direct
from hvdbind.transports.network.hierarchical import Hierarchical
from hvdbind.transports.network.log import NetworkLog
from hvdbind.transports.network.transport import Network
from hvdbind.transports.network.watch import Watch
from hvdbind.transports.network.wire import Wire
from hvdbind.transports.party import Party, Patience

if TYPE_CHECKING:
    from hvdbind.transports.mpi.world import World

POLL_SECONDS = 0.05

Share = Callable[[bytes], bytes]  # gives every rank what rank 0 passes


class _Card(NamedTuple):
    """What each rank tells the others. Rank 0's settings hold for all."""

    host: str
    own_address: str
    hub_address: str
    fusion_bytes: int
    hierarchical: bool


def connect(
    name: str, launch: Launch, party: Party, world: World | None, hierarchical: bool
) -> tuple[Network, Place]:
    if name == "gloo":
        from hvdbind.transports import gloo

    with ExitStack() as resources, ExitStack() as on_failure:
        share: Share = world.share if world else partial(gloo.share_through_torch, party)
        hub = launch.hub or _start_hub(party, share, resources)
        connection = Connection(hub, party.token, party.rank, party.size, settings.link_seconds())
        log = NetworkLog(connection)
        on_failure.callback(log.close)
        fetch = partial(_fetch, log, party, Patience(party))
        card = this_host(), connection.own_address, connection.hub_address
        log.publish(f"card {party.rank}", (*card, settings.fusion_bytes(), hierarchical))
        cards = [_Card(*fetch(f"card {rank}")) for rank in range(party.size)]
        address = _own_address(cards, party.rank)

        wire: Wire
        if world and name == "mpi":
            wire = world.wire()
        else:
            wire = gloo.GlooWire(party.rank, party.size, address, log.publish, fetch)
        resources.callback(wire.close)
        direct = Direct(wire, party.rank, cards[0].fusion_bytes)
        watch = Watch(log, party.rank, lambda: direct.exchanges)
        mover = _add_shared_memory(direct, party, cards, resources)
        on_failure.pop_all()
        network = Network(name, address, party.size, log, watch, mover, resources.pop_all())
    return network, places([card.host for card in cards])[party.rank]


def _start_hub(party: Party, share: Share, resources: ExitStack) -> HubAddress:
    """Where the launcher has none, rank 0 starts it. A secret that the user set is not sent."""
    preset, offer = settings.secret(), ("", "")
    if party.rank == 0:
        listening = addresses(settings.interfaces(), party.one_host)
        hub = HubProcess(listening, settings.link_seconds(), preset)
        resources.callback(hub.release)
        offer = hub.address.endpoints, "" if preset else hub.address.secret
    endpoints, secret = json.loads(share(json.dumps(offer).encode()))
    return HubAddress(endpoints, secret or preset)


def _fetch(log: NetworkLog, party: Party, patience: Patience, key: str) -> Any:
    while not log.wait_for(lambda: key in log.entries or log.gone, POLL_SECONDS):
        absent = [rank for rank in range(party.size) if f"card {rank}" not in log.entries]
        present = set(range(party.size)).difference(absent)
        awaited = absent or present - {party.rank}
        patience.check_on(awaited, report=party.rank == min(present, default=0))
    if key not in log.entries:
        log.check()
        raise HorovodInternalError(
            f"init() failed on rank {party.launched[log.gone[0]]}, whose message gives the cause."
        )
    return log.entries[key]


def _own_address(cards: list[_Card], rank: int) -> str:
    """The one by which this host reached the hub or, on the hub's host, was reached."""
    if wanted := settings.interfaces():
        return addresses(wanted)[0]
    if cards[rank].own_address != cards[rank].hub_address:
        return cards[rank].own_address
    from_afar = (card.hub_address for card in cards if card.own_address != card.hub_address)
    return next(from_afar, cards[rank].own_address)


def _add_shared_memory(
    direct: Direct, party: Party, cards: list[_Card], resources: ExitStack
) -> Mover:
    hosts = [card.host for card in cards]
    if not cards[0].hierarchical or len(set(hosts)) == party.size:
        return direct
    home = [rank for rank, host in enumerate(hosts) if host == hosts[party.rank]]
    launched, token = tuple(party.launched[rank] for rank in home), f"{party.token} {home}"
    near = shm.connect(Party(home.index(party.rank), launched, token, True, party.folder))
    resources.callback(near.close)
    return Hierarchical(near, direct, hosts, party.rank, cards[0].fusion_bytes)
