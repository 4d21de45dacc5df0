"""A rank's place in the job as int32 scalars, looked up when the graph runs."""

from __future__ import annotations

from typing import Any, Callable

import tensorflow as tf

from hvdbind.bootstrap import settings
from hvdbind.common import basics, job
from hvdbind.common.process_sets import ProcessSet, members_of, restore_set, store_set
from hvdbind.contract.framework import Tensor
from hvdbind.tensorflow import python_op
from hvdbind.tensorflow.tracing import as_written

__all__ = ["local_rank_op", "local_size_op", "process_set_included_op", "rank_op", "size_op"]

NOT_INITIALIZED, UNKNOWN_SET = -1, -2


def _size(process_set_id: int) -> int:
    if process_set_id not in job.current().process_sets:
        raise ValueError(f"No process set has the id {process_set_id}.")
    return len(job.current().process_sets[process_set_id].ranks)


def _included(process_set_id: int) -> int:
    if job.running is None:
        return NOT_INITIALIZED
    members = job.running.process_sets.get(process_set_id)
    return UNKNOWN_SET if members is None else int(basics.rank() in members.ranks)


def _check_place(rank: int, size: int) -> int:
    """Only graphs that version 0.1 has saved in an elastic job ask for this."""
    if (basics.rank(), basics.size()) != (rank, size):
        raise ValueError(
            "This graph differentiates a collective, and was traced before the job's ranks "
            "changed. Trace it anew in a reset callback."
        )
    return 0


_QUERIES: dict[str, Callable[..., int]] = {
    "size": _size,
    "included": _included,
    "member": lambda ranks: basics.rank() in members_of(restore_set(ranks)).ranks,
    "local_size": basics.local_size,
    "rank": basics.rank,
    "local_rank": basics.local_rank,
    "check_place": _check_place,
}


@python_op.register("place")
def _answer(inputs: Any, query: str, *arguments: Any) -> list[int]:
    return [_QUERIES[query](*arguments)]


@as_written
def _lookup(query: str, *arguments: Any, name: str | None = None) -> Tensor:
    if tf.executing_eagerly():
        return tf.constant(_QUERIES[query](*arguments), tf.int32)
    return tf.reshape(tf.cast(python_op.call(_answer, query, *arguments), tf.int32), [], name=name)


def current_size(process_set: ProcessSet) -> Any:
    """A graph must not fix the size of an elastic job. That of a host may change too."""
    members = members_of(process_set)
    if members.id > 0 or tf.executing_eagerly() or not settings.is_elastic():
        return len(members.ranks)
    return tf.cast(local_size_op() if members.id else size_op(), tf.float64)


def is_member(process_set: ProcessSet) -> Tensor:
    return _lookup("member", store_set(process_set)) > 0


def size_op(process_set_id: int = 0, name: str | None = None) -> Tensor:
    """Returns a tensor called `name` with the size of that process set when the graph runs."""
    return _lookup("size", int(process_set_id), name=name)


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> Tensor:
    """Returns a tensor called `name` that is 1 if this rank is in that process set, and else 0.

    It is -1 before `init()`, and -2 for an unknown id.
    """
    return _lookup("included", process_set_id and int(process_set_id), name=name)


def local_size_op(name: str | None = None) -> Tensor:
    """Returns a tensor called `name` with the value of `local_size()` when the graph runs."""
    return _lookup("local_size", name=name)


def rank_op(name: str | None = None) -> Tensor:
    """Returns a tensor called `name` with the value of `rank()` when the graph runs."""
    return _lookup("rank", name=name)


def local_rank_op(name: str | None = None) -> Tensor:
    """Returns a tensor called `name` with the value of `local_rank()` when the graph runs."""
    return _lookup("local_rank", name=name)
