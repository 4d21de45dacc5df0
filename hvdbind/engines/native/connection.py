"""Chooses a job's control and transport, and connects them."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from hvdbind import _native
from hvdbind.bootstrap import settings, shm
from hvdbind.bootstrap.group import launched_group, own_terms, take_seat
from hvdbind.bootstrap.host import LOOPBACK
from hvdbind.bootstrap.launch import Launch
from hvdbind.contract.engine import Place

if TYPE_CHECKING:
    from hvdbind.engines.native.network import Network

Ranks = tuple[int, ...]


class Connection(NamedTuple):
    name: str  # as `engine_name()` gives it
    place: Place
    own_sets: list[Ranks]  # those that `connect` was given, as ranks
    all_sets: list[Ranks]  # with those that other ranks' communicators stand for
    arena: _native.Arena | None
    network: Network | None = None  # unless both control and all data stay in shared memory

    @property
    def secret(self) -> str:
        return self.network.secret if self.network else ""

    @property
    def address(self) -> str:
        """Where the other ranks can reach this host."""
        return self.network.address if self.network else LOOPBACK

    @property
    def host_ranks(self) -> Ranks:
        hosts = self.network.hosts if self.network else [0] * self.place.size
        return tuple(rank for rank, host in enumerate(hosts) if host == hosts[self.place.rank])

    def check(self) -> None:
        """Raises if the coordinator is lost."""
        if self.network:
            self.network.carrier.check()

    def close(self) -> None:
        """For when the core has left the job."""
        if self.network:
            self.network.close()


def choose(name: str, launch: Launch, has_communicator: bool = False) -> str:
    if name != "auto":
        return name
    if has_communicator or _meets_through_mpi(launch):
        return "mpi"
    return "shm" if launch.size in (1, launch.local_size) or launch.job is None else "gloo"


def _meets_through_mpi(launch: Launch) -> bool:
    if launch.launcher == "srun" and launch.job and 1 != launch.size == launch.local_size:
        # One node needs no MPI. Where there is one, the program may count on init() to start it.
        return "mpi4py.MPI" in sys.modules or (launch.offers_mpi and _has_mpi4py())
    return launch.launcher in ("mpirun", "srun") and launch.size != 1


def _has_mpi4py() -> bool:
    with suppress(ImportError):
        import mpi4py  # noqa: F401

        return True
    return False


def connect(asked: str, launch: Launch, comm: Any, sets: Sequence[Any]) -> Connection:
    """`comm`, if given, and each of `sets` is a tuple of ranks or an mpi4py communicator."""
    has_communicator = any(hasattr(entry, "Get_rank") for entry in (comm, *sets))
    name, world = choose(asked, launch, has_communicator), None

    def is_hierarchical(one_host: bool) -> bool:
        """Whoever names a library for one host means it to carry the data."""
        return settings.hierarchical(default=asked == "auto" or not one_host)

    def carrier(one_host: bool) -> str:
        return "shm" if one_host and is_hierarchical(one_host) and asked == "auto" else name

    if name == "mpi" or has_communicator or _meets_through_mpi(launch):
        from hvdbind.bootstrap.mpi import World

        world = World(launch, comm, lambda one_host: own_terms(carrier(one_host)))
    group = world.group if world else launched_group(launch, comm)
    if not world and group.size > 1:
        take_seat(group.token, group.launched[group.rank])
    own_sets, all_sets = world.translate(sets) if world else (list(sets), list(sets))
    terms = own_terms(carrier(group.one_host))
    if carrier(group.one_host) == "shm":
        if world:
            world.release()
        place = Place(group.rank, group.size, group.rank, group.size)
        return Connection(name, place, own_sets, all_sets, shm.connect(group, terms))

    from hvdbind.engines.native import network

    hierarchical = is_hierarchical(group.one_host)
    joined = network.connect(name, launch, group, world, hierarchical, terms)
    return Connection(name, joined.place, own_sets, all_sets, joined.arena, joined)
