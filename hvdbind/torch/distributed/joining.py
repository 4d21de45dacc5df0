"""Forms the job that a group runs in: the launcher's, or the one that torch was told of.

A program that starts its own processes, as with `mp.spawn` or Lightning, gives each its rank
through `init_process_group`. They then meet at torch's store. To torch, a rank of -1 means any.
"""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from typing import Any

from hvdbind.bootstrap import settings, torch_store
from hvdbind.bootstrap.group import reporting_delay
from hvdbind.bootstrap.host import this_host
from hvdbind.bootstrap.launch import Launch
from hvdbind.common import basics, job
from hvdbind.torch.distributed.work import dist

_formed: job.Job | None = None  # at torch's store


def join_as_launched(rank: int, size: int) -> bool:
    """Joins the launcher's job, unless that is another one than torch asks for."""
    global _formed
    if _formed and not (job.running is _formed and _fits(rank, size, *_formed.place[:2])):
        if job.running is _formed:
            basics.shutdown()
        settings.give_launch(_formed := None)
    launch = settings.launch()
    is_open = not job.running and launch.worker is None  # an elastic job's launcher has the say
    if launch.size == 1 and launch.worker is None and (rank, size) == (-1, -1):
        rank, size = settings.torch_place()  # which a process that it has started may have set
    is_set_by_hand = launch.launcher == "torchrun" and launch.local_size is None
    if is_open and (is_set_by_hand or not _fits(rank, size, launch.rank, launch.size)):
        return False
    basics.init()
    _check_place(rank, size)
    return True


def join(rank: int, size: int, store: Any) -> None:
    global _formed
    if not join_as_launched(rank, size):
        settings.give_launch(_meet(rank, size, store))
        torch_store.meet_at(store)
        basics.init()
        _formed = job.running


def join_beside(ranks: Sequence[int], store: Any) -> None:
    """For a new group, whose default group may be another backend's."""
    if list(ranks) == list(range(dist.get_world_size())):
        join(dist.get_rank(), len(ranks), store)
    elif not job.running:
        raise ValueError("Call hvd.init() on every rank before new_group(backend='hvdbind').")
    _check_place(dist.get_rank(), dist.get_world_size())


def _fits(rank: int, size: int, known_rank: int | None, known_size: int | None) -> bool:
    pairs = (rank, known_rank), (size, known_size)
    return all(known is None or asked in (-1, known) for asked, known in pairs)


def _check_place(rank: int, size: int) -> None:
    if not _fits(rank, size, basics.rank(), basics.size()):
        raise ValueError(
            f"torch.distributed was given rank {rank} of {size}, but hvd.init() has made this "
            f"process rank {basics.rank()} of {basics.size()}. Leave both out, or call "
            "init_process_group before hvd.init() in a job that is not elastic."
        )


def _meet(rank: int, size: int, store: Any) -> Launch:
    """The store may hold the keys of an earlier meeting."""
    meeting = (store.add(f"arrivals of {size}", 1) - 1) // size
    store = dist.PrefixStore(f"meeting {meeting} of {size}", store)
    store.set(f"host {rank}", this_host())
    if not rank:
        store.set("job", secrets.token_hex(16))
    with reporting_delay("for the other ranks at torch's store"):
        hosts = [store.get(f"host {other}") for other in range(size)]
        token = store.get("job").decode()
    local_rank, local_size = hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank])
    return Launch("torchrun", rank, size, local_rank, local_size, token)
