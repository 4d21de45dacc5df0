"""How the ranks of torchrun, which have only its store to meet at, learn the coordinator's address.

The store answers anyone, so an answer stays in it only until its rank has read it, and each place
in the job gets one answer.

The store also outlasts a restart, and the agents do not agree on how many restarts there have been.
So rank 0 opens a new round for each rendezvous. A rank draws a ticket in the latest round and says
which place it claims, and rank 0 answers under the ticket's number. A rank that has asked in a
round that is over gets no answer, and asks again in the next.

Gloo gets torch from here too, as this import gives the remedy if it fails.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any

from hvdbind.bootstrap import settings
from hvdbind.bootstrap.group import Group, InitStallCheck, reporting_delay, seat_conflict
from hvdbind.contract.errors import HorovodInternalError

try:
    import torch
except ImportError as error:
    raise HorovodInternalError(
        f"Gloo comes with torch, whatever framework you train with, and it does not import "
        f"({error}). Install the CPU build of torch 2.1 or later, as PyTorch's installation guide "
        "describes: the default build can overwrite another framework's cuDNN and NCCL. "
        "Or use MPI instead: pip install mpi4py mpich, then hvdrun --mpi."
    ) from None

__all__ = ["dist", "meet_at", "share", "torch"]

POLL_SECONDS = 0.01
_NOTHING, _TAKEN = b"-", b"taken"
_STORE_ERRORS = (RuntimeError, OSError)  # torch 2.1 raises Python's own TimeoutError

dist: Any = torch.distributed
_answered_in: dict[str, int] = {}  # by token, the last round in which this process got its answer


_given_store: Any = None


def meet_at(store: Any) -> None:
    """For a job that the program has formed with a store of its own."""
    global _given_store
    _given_store = store
    _answered_in.clear()


def share(group: Group, rendezvous: ExitStack, value: bytes) -> bytes:
    """Returns rank 0's value. Rank 0 goes on answering until `rendezvous` is closed."""
    if group.size == 1:
        return value
    with _explaining_failure():
        store = dist.PrefixStore(f"hvdbind {group.token}", _given_store or _store())
        if group.rank:
            return _ask(store, group)
        current = _round(store, store.add("rounds", 1))
    done = threading.Event()
    thread = threading.Thread(
        target=_answer, args=[current, value, done], name="hvdbind store", daemon=True
    )
    thread.start()
    rendezvous.callback(thread.join)
    rendezvous.callback(done.set)
    return value


def _round(store: Any, number: int) -> Any:
    return dist.PrefixStore(f"round {number}", store)


def _peek(store: Any, key: str) -> bytes:
    """`get` would wait for the key, and hold up every other user of the store meanwhile."""
    return bytes(store.compare_set(key, "", _NOTHING))


def _ask(store: Any, group: Group) -> bytes:
    stall_check = InitStallCheck(group)
    number, ticket = _answered_in.get(group.token, 0), None
    while True:
        if (latest := store.add("rounds", 0)) > number:  # adding 0 is a read that does not block
            number, current = latest, _round(store, latest)
            ticket = current.add("tickets", 1)
            current.add(f"claim {ticket}", group.rank)
        if ticket and (answer := _peek(current, f"answer {ticket}")) != _NOTHING:
            current.delete_key(f"answer {ticket}")
            if answer == _TAKEN:
                raise seat_conflict(group.launched[group.rank])
            _answered_in[group.token] = number
            return answer
        stall_check.check_on([0])
        time.sleep(POLL_SECONDS)


def _answer(store: Any, value: bytes, done: threading.Event) -> None:
    answered: set[int] = set()
    given: set[int] = set()
    with suppress(*_STORE_ERRORS):  # the store is gone, which the ranks that ask will report
        while not done.wait(POLL_SECONDS):
            for ticket in range(1, store.add("tickets", 0) + 1):
                if ticket not in answered and (rank := store.add(f"claim {ticket}", 0)):
                    store.set(f"answer {ticket}", _TAKEN if rank in given else value)
                    answered.add(ticket)
                    given.add(rank)
        for ticket in answered:  # a rank may have died before it read its own
            store.compare_set(f"answer {ticket}", value, _NOTHING)


@cache
def _store() -> Any:
    seconds = settings.stall_limits().shutdown
    limit = {"timeout": timedelta(seconds=seconds)} if seconds < math.inf else {}
    with reporting_delay("for torch's store at MASTER_ADDR"):
        # Given the true size, rank 0 would wait there for the others and not say who is missing.
        return next(dist.rendezvous("env://", world_size=1, **limit))[0]


@contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except HorovodInternalError:
        raise
    except _STORE_ERRORS as error:
        _store.cache_clear()  # the next attempt may find a new one, whose rounds count from 1
        _answered_in.clear()
        raise HorovodInternalError(
            f"torch's store at MASTER_ADDR and MASTER_PORT has failed: {error}\nCheck that rank 0 "
            "runs at that address, and that no other job uses the port."
        ) from None
