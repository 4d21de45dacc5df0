"""`init()` in a process that a rank has started, such as a DataLoader's worker.

Under `spawn` and `forkserver` such a child imports the script again, and inherits the launcher's
variables. It is not a rank, so it learns its parent's place and joins nothing.
"""

from __future__ import annotations

import multiprocessing
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

from hvdbind import engines
from hvdbind.bootstrap import settings
from hvdbind.bootstrap.launch import ALONE, Launch
from hvdbind.bootstrap.placement import places
from hvdbind.bootstrap.worker_events import read_membership
from hvdbind.common import job
from hvdbind.common import process_sets as sets
from hvdbind.common.extension import imported_frameworks
from hvdbind.contract.engine import Engine, Members, Place
from hvdbind.contract.errors import HorovodInternalError


def announce() -> None:
    """Tells this process's future children whether it is in a job now, and where."""
    if job.running is None:
        settings.set_parent(None)
    elif settings.launch() != ALONE:  # then each child is a job of one rank, as its parent is
        settings.set_parent(settings.Parent(job.running.engine.name, job.running.place))


def init_as_child(comm: Any, initial: Sequence[sets.ProcessSet]) -> bool:
    """Does all that `init()` does in a rank's child. Returns False in any other process."""
    launch, parent = settings.launch(), settings.parent()
    if launch == ALONE or not (parent or _is_worker()):
        return False
    name = parent.engine if parent else engines.expected_name(imported_frameworks)
    place = _elastic_place(launch) or (parent.place if parent else _launched_place(launch, comm))
    job.running = job.Job(cast(Engine, _NoEngine(name, place)))
    job.running.inherited = True
    sets.register(sets.global_process_set, Members(0, tuple(range(place.size))))
    for number, process_set in enumerate(sets.usable_at(place.size, initial), 1):
        if process_set.ranks:  # a communicator means nothing here
            sets.register(process_set, Members(number, tuple(process_set.ranks)))
    sets.begin(initial, after_reset=False)
    return True


def _is_worker() -> bool:
    """For one that began before its parent called `init()`.

    A child that calls `init()` from its target function is no such worker: it stands in for a
    parent that never does. One that calls it while importing only repeats what its parent did.
    """
    importing = getattr(multiprocessing.current_process(), "_inheriting", False)
    worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return bool(importing or (worker_info and worker_info()))


def _elastic_place(launch: Launch) -> Place | None:
    """A fork server keeps the variables of the generation in which it started."""
    if launch.worker is not None and launch.agent:
        with suppress(OSError, ValueError, IndexError):
            membership = read_membership(launch.agent)
            hosts = [variables["HOROVOD_HOSTNAME"] for variables in membership.places]
            return places(hosts)[membership.members.index(launch.worker)]
    return None


def _launched_place(launch: Launch, comm: Any) -> Place:
    rank, size = launch.rank, launch.size
    one_host = size is not None and size in (1, launch.local_size)
    if hasattr(comm, "Get_rank"):
        rank = size = None
    elif comm:
        rank, size = comm.index(rank) if rank in comm else None, len(comm)
    if rank is not None and size is not None and one_host:
        return Place(rank, size, rank, size)
    local = {} if comm else {"local_rank": launch.local_rank, "local_size": launch.local_size}
    return cast(Place, _PartialPlace({"rank": rank, "size": size, **local}))


class _PartialPlace:
    def __init__(self, fields: Mapping[str, int | None]) -> None:
        vars(self).update({name: value for name, value in fields.items() if value is not None})

    def __getattr__(self, name: str) -> int:
        raise HorovodInternalError(
            f"This process was started before its parent called init(), and the launcher does not "
            f"give its {name}. Call init() before starting any worker."
        )


class _NoEngine:
    """What an engine is asked by code that does not communicate. `job.connected` stops the rest."""

    in_shared_memory = False
    host_ranks: tuple[int, ...] = ()

    def __init__(self, name: str, place: Place) -> None:
        self.name, self.place = name, place

    def feature(self, query: str) -> Any:
        return engines.feature(imported_frameworks, query)

    def refuse(self, members: Members, kind: str | None, name: str, reason: str) -> None:
        """No rank waits for this process."""

    def watch_hosts(self, state: Any) -> None:
        """That is for the parent."""


def _catch_up() -> None:
    """A fork server that has imported the script may have done so some generations ago."""
    current = job.running
    is_child = current and isinstance(current.engine, _NoEngine)
    if current and is_child and (place := _elastic_place(settings.launch())):
        current.place = place
        sets.register(sets.global_process_set, Members(0, tuple(range(place.size))))


os.register_at_fork(after_in_child=_catch_up)
