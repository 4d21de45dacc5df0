"""Subsets of ranks that run collectives among themselves."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from hvdbind.bootstrap import settings
from hvdbind.common import job
from hvdbind.contract.engine import UNREGISTERED, Members


def parse_ranks(ranks_or_comm: Any, argument: str) -> Any:
    """A tuple of ranks, or the mpi4py communicator as it came."""
    if hasattr(ranks_or_comm, "Get_rank"):
        return ranks_or_comm
    try:
        ranks = tuple(map(operator.index, ranks_or_comm))
    except TypeError:
        raise ValueError(
            f"{argument} takes a list of ranks or an mpi4py communicator, not {ranks_or_comm!r}."
        ) from None
    if len(set(ranks)) < len(ranks) or min(ranks, default=0) < 0:
        raise ValueError(f"{argument} takes distinct ranks from 0 up, not {list(ranks)}.")
    return ranks


class ProcessSet:
    """Some of the job's ranks, which can run collectives among themselves.

    `ranks_or_comm` lists global ranks, or is an mpi4py communicator. The set is usable once it has
    been passed to `init` or `add_process_set`. `ranks` then lists its members, and `process_set_id`
    is its number, which is None while it is not registered. Raises ValueError for ranks that repeat
    or are negative.
    """

    process_set_id: int | None = None
    ranks: list[int] | None = None
    mpi_comm: Any = None

    def __init__(self, ranks_or_comm: Sequence[int] | Any) -> None:
        parsed = parse_ranks(ranks_or_comm, "ProcessSet")
        if isinstance(parsed, tuple):
            self.ranks = sorted(parsed)
        else:
            self.mpi_comm = parsed

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of the global set follows it, as it may come from a job of another size."""
        self.__dict__ = vars(global_process_set) if state.get("process_set_id") == 0 else {**state}

    def size(self) -> int | None:
        """Returns the number of members, or None while the set is not registered."""
        return None if self.process_set_id is None else len(members_of(self).ranks)

    def rank(self) -> int | None:
        """Returns this process's index in the set, or None while that is not registered.

        Raises ValueError on a rank outside it.
        """
        if self.process_set_id is None:
            return None
        return own_members(self).ranks.index(job.current().place.rank)

    def included(self) -> bool | None:
        """Returns whether this rank is a member, or None while the ranks are unknown."""
        return None if self.ranks is None else job.current().place.rank in self.ranks

    def __repr__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, "
            f"mpi_comm={self.mpi_comm})"
        )


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0


class _HostSet(ProcessSet):
    """The ranks of this rank's host in the current job. Nobody registers it, so nobody waits."""

    def __init__(self) -> None:
        pass

    def __reduce__(self) -> str:
        return "host_process_set"

    @property
    def process_set_id(self) -> int | None:  # type: ignore[override]
        return UNREGISTERED if job.running else None

    @property
    def ranks(self) -> list[int] | None:  # type: ignore[override]
        return list(members_of(self).ranks) if job.running else None


host_process_set = _HostSet()
_STORED_HOST = [UNREGISTERED]  # which is no rank

_registered: list[ProcessSet] = []
_given: list[ProcessSet] = []  # to init(); they come back after each reset
_after_reset = False


def members_of(process_set: ProcessSet) -> Members:
    known = job.current().process_sets
    try:
        return known[process_set.process_set_id]  # type: ignore[index]
    except (KeyError, AttributeError):
        if process_set is host_process_set:
            return _members_of_host()
        raise ValueError(
            f"{process_set!r} is not a registered process set. "
            "Pass a ProcessSet to init() or add_process_set() first."
        ) from None


def _members_of_host() -> Members:
    current = job.current()
    if current.engine.name == "horovod":
        raise ValueError(
            "sync_hosts_every does not run on the Horovod engine, which cannot reduce within a "
            "host without a registered process set. Set HVDBIND_ENGINE=auto."
        )
    return Members(UNREGISTERED, current.engine.host_ranks or (current.place.rank,))


def own_members(process_set: ProcessSet) -> Members:
    """The members of a set that this rank must belong to."""
    members = members_of(process_set)
    if members.id and (rank := job.current().place.rank) not in members.ranks:
        raise ValueError(
            f"Rank {rank} is not a member of the provided process set {list(members.ranks)}. "
            "Guard the call with `if process_set.included():`."
        )
    return members


def _check_new(ranks: Sequence[int], size: int, existing: Iterable[Sequence[int]]) -> None:
    if not ranks or max(ranks) >= size:
        raise ValueError(f"A process set needs ranks from 0 to {size - 1}, not {list(ranks)}.")
    _check_distinct(ranks, [range(size), *existing])


def _check_distinct(ranks: Sequence[int], existing: Iterable[Sequence[int]]) -> None:
    if any(list(ranks) == list(other) for other in existing):
        raise ValueError(f"Attempted to add a duplicate process set: ranks {list(ranks)}.")


def _awaits_growth(process_set: ProcessSet, size: int) -> bool:
    """Whether an elastic job is too small for the set, or is all of it."""
    ranks = process_set.ranks or ()
    fits = max(ranks, default=0) < size and len(ranks) < size
    return settings.is_elastic() and bool(ranks) and not fits


def usable_at(size: int | None, given: Sequence[ProcessSet]) -> list[ProcessSet]:
    """Checks the sets of an `init()`, and returns those that a job of this size can register."""
    if not size:
        return list(given)
    listed = [entry for entry in given if entry.mpi_comm is None]
    for index, entry in enumerate(listed):
        _check_distinct(entry.ranks or (), (other.ranks or () for other in listed[:index]))
        if not _awaits_growth(entry, size):
            _check_new(entry.ranks or (), size, ())
    return [entry for entry in given if not _awaits_growth(entry, size)]


def register(process_set: ProcessSet, members: Members) -> None:
    job.current().process_sets[members.id] = members
    process_set.process_set_id, process_set.ranks = members.id, list(members.ranks)
    if members.id and process_set not in _registered:
        _registered.append(process_set)


def begin(given: Sequence[ProcessSet], after_reset: bool) -> None:
    """Notes the sets of the `init()` that has just started a job."""
    global _after_reset
    _after_reset = after_reset
    earlier = [entry for entry in _given if after_reset and entry not in given]
    _given[:] = given
    recognise([entry for entry in earlier if _given_twin(entry)])


def recognise(process_sets: Sequence[ProcessSet]) -> None:
    """Gives ids to further objects for sets that the job has, as a repeated `init()` brings."""
    current = job.current()
    known = {members.ranks: members for members in current.process_sets.values()}
    for process_set in process_sets:
        twin = _given_twin(process_set)
        if twin and process_set not in _given:
            _given.append(process_set)
        if twin and _awaits_growth(process_set, current.place.size):
            continue
        members = known.get(tuple(process_set.ranks or ()))
        if members is None:
            raise ValueError(f"init() has already run without {process_set}; use add_process_set.")
        register(process_set, members)


def _given_twin(process_set: ProcessSet) -> ProcessSet | None:
    """The set with the same ranks that `init()` was given."""
    return next((entry for entry in _given if entry.ranks == process_set.ranks), None)


def forget_all() -> None:
    while _registered:
        _registered.pop().process_set_id = None


def add_process_set(process_set: ProcessSet | Sequence[int]) -> ProcessSet:
    """Registers a set. Every rank of the job calls this, member or not.

    After a reset, a set that `init()` was given is returned without communicating, because new
    workers run no reset callbacks.

    `process_set` is a ProcessSet or a list of ranks, and the result is the registered set. Raises
    ValueError for a duplicate or for a rank outside the job.
    """
    current = job.in_order()
    added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    if added.ranks is None:
        raise NotImplementedError("Only init() takes a set made from a communicator; list ranks.")
    twin = _given_twin(added) if _after_reset else None
    if twin and (twin.process_set_id or _awaits_growth(twin, current.place.size)):
        if added is not process_set:
            return twin
        recognise([added])
        return added
    existing = (members.ranks for members in current.process_sets.values())
    _check_new(added.ranks, current.place.size, existing)
    register(added, current.engine.add_process_set(tuple(added.ranks)))
    return added


def remove_process_set(process_set: ProcessSet) -> bool:
    """Unregisters `process_set` and returns True. Every rank of the job calls this.

    Returns False for the global set and for one that is not registered.
    """
    current = job.in_order()
    if not process_set.process_set_id:
        return False
    members = members_of(process_set)
    current.engine.remove_process_set(members)
    del current.process_sets[members.id]
    current.forget_plans()
    for other in [process_set, *_registered]:
        if other.process_set_id == members.id:
            other.process_set_id = None
    _registered[:] = [other for other in _registered if other.process_set_id]
    return True


class _SetByRanks(ProcessSet):
    """Stands for whichever set has these ranks in the current job."""

    @property
    def process_set_id(self) -> int | None:  # type: ignore[override]
        known = job.running.process_sets.values() if job.running else ()
        return next((members.id for members in known if list(members.ranks) == self.ranks), None)


def store_set(process_set: ProcessSet) -> list[int] | None:
    """A set as a graph or a copy keeps it, since those may outlive the id that it had.

    The ranks of the global set, which is None here, and those of a host change with the job.
    """
    if process_set is host_process_set:
        return list(_STORED_HOST)
    return None if process_set is global_process_set else list(process_set.ranks or ())


def restore_set(ranks: Sequence[int] | None) -> ProcessSet:
    return global_process_set if ranks is None else _set_with_ranks(tuple(ranks))


@lru_cache(maxsize=1024)
def _set_with_ranks(ranks: tuple[int, ...]) -> ProcessSet:
    """One object for equal ranks, as the plans of earlier ops are found by it."""
    return host_process_set if list(ranks) == _STORED_HOST else _SetByRanks(ranks)
