"""Carries torch's default group through an elastic job's reset, with the DDP models that use it.

The group stays the same object, since the program and its models hold it. Whatever the training
function has made is dropped, as the function makes it again.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from hvdbind.common import basics
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.torch.distributed import ddp
from hvdbind.torch.distributed.group import Group, World
from hvdbind.torch.distributed.work import c10d, dist

_OUR_ERROR = f"{HorovodInternalError.__name__}: "


class _Groups(NamedTuple):
    existing: set[Any]
    next_name: int


class Regrouping:
    _before: _Groups | None = None  # the training function began

    def before_sync(self) -> None:
        self._before = None
        if not isinstance(default := dist.group.WORLD, Group):
            return
        if has_moved := default.is_outdated():
            _move_to_the_new_job(default)
        arrival = World.current().arrival
        is_late = arrival and arrival.is_late()
        if arrival:
            arrival.note_training()
        self._before = _Groups(set(c10d._world.pg_map), c10d._world.group_count)
        if has_moved or is_late:
            ddp.renew_all(default)

    def before_reset(self) -> None:
        ddp.retire_those_of_the_function()
        if not isinstance(dist.group.WORLD, Group):
            return
        if not self._before or dist.group.WORLD not in self._before.existing:
            dist.destroy_process_group()
            return
        for group in set(c10d._world.pg_map) - self._before.existing:
            dist.destroy_process_group(group)
        c10d._world.group_count = self._before.next_name

    def cause_of(self, error: RuntimeError) -> str | None:
        """A future passes on only the text of an error."""
        _, found, rest = str(error).rpartition(_OUR_ERROR)
        return rest.partition("\n")[0] if found else None


def _move_to_the_new_job(default: Group) -> None:
    World.current().begin_default_group()
    default.enter_job(range(basics.size()))
    c10d._world.pg_group_ranks[default] = {rank: rank for rank in default.ranks}
    c10d._update_default_pg(default)
    if dist.ProcessGroup.size(default) != basics.size():
        raise RuntimeError("A group can follow an elastic job to another size from torch 2.6 on.")
