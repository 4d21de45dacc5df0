"""The table of transports. Each is imported only when a job uses it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from hvdbind.contract import settings
from hvdbind.contract.device import DeviceTransport
from hvdbind.contract.engine import Place
from hvdbind.contract.launch import Launch
from hvdbind.contract.transport import Transport
from hvdbind.transports.party import launched_party

Ranks = tuple[int, ...]


class Connection(NamedTuple):
    transport: Transport
    place: Place
    own_sets: list[Ranks]  # those that `connect` was given, as ranks
    all_sets: list[Ranks]  # with those that other ranks' communicators stand for


def choose(name: str, launch: Launch, has_communicator: bool = False) -> str:
    if name != "auto":
        return name
    if has_communicator or _meets_through_mpi(launch):
        return "mpi"
    return "shm" if launch.size in (1, launch.local_size) or launch.job is None else "gloo"


def _meets_through_mpi(launch: Launch) -> bool:
    return launch.launcher in ("mpirun", "srun") and launch.size != 1


def connect(asked: str, launch: Launch, comm: Any, sets: Sequence[Any]) -> Connection:
    """`comm`, if given, and each of `sets` is a tuple of ranks or an mpi4py communicator."""
    has_communicator = any(hasattr(entry, "Get_rank") for entry in (comm, *sets))
    name, world = choose(asked, launch, has_communicator), None
    if name == "mpi" or has_communicator or _meets_through_mpi(launch):
        from hvdbind.transports.mpi.world import World

        world = World(launch, comm)
    party = world.party if world else launched_party(launch, comm)
    own_sets, all_sets = world.translate(sets) if world else (list(sets), list(sets))
    if name == "shm":
        from hvdbind.transports import shm

        place = Place(party.rank, party.size, party.rank, party.size)
        return Connection(shm.connect(party), place, own_sets, all_sets)

    from hvdbind.transports.network import meeting

    # Whoever names a library for one host means it to carry the data.
    hierarchical = settings.hierarchical(default=asked == "auto" or not party.one_host)
    return Connection(
        *meeting.connect(name, launch, party, world, hierarchical), own_sets, all_sets
    )


def nccl_beside(connection: Connection, launch: Launch) -> DeviceTransport | None:
    """Not in an elastic job: a GPU that waits for a lost rank cannot be called back."""
    if launch.worker is not None or not settings.nccl_allowed():
        return None

    from hvdbind.transports.nccl import Nccl

    return Nccl(connection.transport, connection.place.rank)
