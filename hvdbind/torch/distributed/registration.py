"""Registers the backend, and makes every change to torch.distributed's own functions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from hvdbind.bootstrap import settings
from hvdbind.common import basics, recovery
from hvdbind.torch.distributed import accelerate, ddp, joining, series, store
from hvdbind.torch.distributed.collectives import Collectives
from hvdbind.torch.distributed.group import BACKEND, DEVICES, World
from hvdbind.torch.distributed.messages import Messages
from hvdbind.torch.distributed.regrouping import Regrouping
from hvdbind.torch.distributed.work import c10d, dist

_TAKEN_OVER = {"gloo", "nccl", "undefined"}  # the last is torch's word for no choice


class ProcessGroup(Collectives, Messages):
    pass


@functools.cache
def register() -> None:
    dist.Backend.register_backend(BACKEND, _create, extended_api=True, devices=DEVICES)
    c10d.rendezvous = _without_an_address(c10d.rendezvous)
    c10d._new_process_group_helper = _taking_over(c10d._new_process_group_helper)
    dist.monitored_barrier = c10d.monitored_barrier = _for_ours_too(c10d.monitored_barrier)
    series.follow_callbacks()
    accelerate.allow_backend()
    recovery.followers.append(Regrouping())
    if settings.is_elastic():
        ddp.follow_models()


def _is_ours(backend: object) -> bool:
    """A group has one backend for all devices, so ours for any of them is ours for all."""
    names = {part.rpartition(":")[2] for part in str(backend).lower().split(",")}
    return BACKEND in names or (settings.is_as_torch() and names <= _TAKEN_OVER)


def _create(options: Any, _: object) -> ProcessGroup:
    ranks = tuple(options.global_ranks_in_group)
    if ranks:
        joining.join_beside(ranks, options.store)
    else:
        joining.join(options.group_rank, options.group_size, options.store)
        World.current().begin_default_group()
    return ProcessGroup(ranks or range(basics.size()), options.group_id, options.timeout)


def _without_an_address(rendezvous: Any) -> Any:
    """torch meets through `env://` before it asks any backend, and does not say for which.

    This looks at the caller, since a program may have imported init_process_group by name already.
    """

    @functools.wraps(rendezvous)
    def meet(url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Iterator[Any]:
        is_for_us = url == "env://" and _is_ours(_callers_variable("backend"))
        if not (is_for_us and joining.join_as_launched(rank, world_size)):
            return rendezvous(url, rank, world_size, **options)  # type: ignore[no-any-return]
        fresh = store.under(f"default group {World.current().default_groups}")
        return iter([(fresh, basics.rank(), basics.size())])

    return meet


def _callers_variable(name: str) -> object:
    return inspect.stack(context=0)[2].frame.f_locals.get(name)


def _taking_over(make_group: Any) -> Any:
    """`get_backend` still gives the name that was asked for, by which programs choose devices."""

    @functools.wraps(make_group)
    def make(*arguments: Any, **options: Any) -> Any:
        call = inspect.signature(make_group).bind(*arguments, **options)
        if not _is_ours(backend := call.arguments["backend"]):
            return make_group(*arguments, **options)
        call.arguments["backend"] = dist.Backend(BACKEND)
        group, group_store = make_group(*call.args, **call.kwargs)
        if isinstance(group, ProcessGroup):
            c10d._world.pg_map[group] = backend, group_store
        return group, group_store

    return make


def _for_ours_too(monitored_barrier: Any) -> Any:
    """Some versions of torch allow it only for a backend whose name is Gloo's."""

    @functools.wraps(monitored_barrier)
    def barrier(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> Any:
        if not isinstance(ours := group or dist.group.WORLD, ProcessGroup):
            return monitored_barrier(group, timeout, wait_all_ranks)
        is_number = isinstance(timeout, (int, float))
        return ours.monitored_barrier(timedelta(seconds=timeout) if is_number else timeout)

    return barrier
