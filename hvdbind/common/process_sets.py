"""Subsets of ranks that run collectives among themselves."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any

from hvdbind.common import job
from hvdbind.contract.engine import Members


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
    """Some of the job's ranks. Usable once passed to `init` or `add_process_set`."""

    process_set_id: int | None = None
    ranks: list[int] | None = None
    mpi_comm: Any = None

    def __init__(self, ranks_or_comm: Sequence[int] | Any) -> None:
        parsed = parse_ranks(ranks_or_comm, "ProcessSet")
        if isinstance(parsed, tuple):
            self.ranks = sorted(parsed)
        else:
            self.mpi_comm = parsed

    def size(self) -> int | None:
        return None if self.process_set_id is None else len(members_of(self).ranks)

    def rank(self) -> int | None:
        """This process's index in the set."""
        if self.process_set_id is None:
            return None
        return own_members(self).ranks.index(job.current().place.rank)

    def included(self) -> bool | None:
        return None if self.ranks is None else job.current().place.rank in self.ranks

    def __repr__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, "
            f"mpi_comm={self.mpi_comm})"
        )


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0

_registered: list[ProcessSet] = []


def members_of(process_set: ProcessSet) -> Members:
    known = job.current().process_sets
    try:
        return known[process_set.process_set_id]  # type: ignore[index]
    except (KeyError, AttributeError):
        raise ValueError(
            f"{process_set!r} is not a registered process set. "
            "Pass a ProcessSet to init() or add_process_set() first."
        ) from None


def own_members(process_set: ProcessSet) -> Members:
    """The members of a set that this rank must belong to."""
    members = members_of(process_set)
    if members.id and (rank := job.current().place.rank) not in members.ranks:
        raise ValueError(
            f"Rank {rank} is not a member of the provided process set {list(members.ranks)}. "
            "Guard the call with `if process_set.included():`."
        )
    return members


def check_new(ranks: Sequence[int], size: int, existing: Iterable[Sequence[int]]) -> None:
    if not ranks or max(ranks) >= size:
        raise ValueError(f"A process set needs ranks from 0 to {size - 1}, not {list(ranks)}.")
    if any(list(ranks) == list(other) for other in (range(size), *existing)):
        raise ValueError(f"Attempted to add a duplicate process set: ranks {list(ranks)}.")


def register(process_set: ProcessSet, members: Members) -> None:
    job.current().process_sets[members.id] = members
    process_set.process_set_id, process_set.ranks = members.id, list(members.ranks)
    if members.id:
        _registered.append(process_set)


def forget_all() -> None:
    while _registered:
        _registered.pop().process_set_id = None


def add_process_set(process_set: ProcessSet | Sequence[int]) -> ProcessSet:
    """Registers a set. Every rank of the job calls this, member or not."""
    current = job.connected()
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if process_set.ranks is None:
        raise NotImplementedError("Only init() takes a set made from a communicator; list ranks.")
    existing = (members.ranks for members in current.process_sets.values())
    check_new(process_set.ranks, current.place.size, existing)
    register(process_set, current.engine.add_process_set(tuple(process_set.ranks)))
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Every rank calls this. Returns False for the global set and for one not registered."""
    current = job.connected()
    if not process_set.process_set_id:
        return False
    members = members_of(process_set)
    current.engine.remove_process_set(members)
    del current.process_sets[members.id]
    process_set.process_set_id = None
    _registered[:] = [other for other in _registered if other is not process_set]
    return True
