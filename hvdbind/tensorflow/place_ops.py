"""A rank's place in the job as int32 scalars, looked up when the graph runs."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, Callable

import numpy as np
import tensorflow as tf

from hvdbind.common import basics, job
from hvdbind.contract import settings
from hvdbind.contract.framework import Tensor
from hvdbind.tensorflow.tracing import as_written

__all__ = ["local_rank_op", "local_size_op", "process_set_included_op", "rank_op", "size_op"]

NOT_INITIALIZED, UNKNOWN_SET = -1, -2


@as_written
def _lookup(query: Callable[[], int], name: str | None) -> Tensor:
    if tf.executing_eagerly():
        return tf.constant(query(), tf.int32)
    return tf.reshape(tf.numpy_function(lambda: np.int32(query()), [], tf.int32), [], name=name)


def current(factor: Callable[[], float]) -> Any:
    """A factor that depends on the job's size, which a graph must not fix if the job is elastic."""
    if tf.executing_eagerly() or not settings.is_elastic():
        return factor()
    return tf.reshape(tf.numpy_function(lambda: np.float64(factor()), [], tf.float64), [])


def fixing_the_place() -> Any:
    """Around nodes that hold this rank or the size. They fail once an elastic job changes those."""
    if tf.executing_eagerly() or not settings.is_elastic():
        return nullcontext()
    traced = basics.rank(), basics.size()

    def check() -> int:
        if (basics.rank(), basics.size()) != traced:
            raise ValueError(
                "This graph differentiates a collective, and was traced before the job's ranks "
                "changed. Trace it anew in a reset callback."
            )
        return 0

    return tf.control_dependencies([_lookup(check, None)])


def size_op(process_set_id: int = 0, name: str | None = None) -> Tensor:
    def size() -> int:
        if process_set_id not in job.current().process_sets:
            raise ValueError(f"No process set has the id {process_set_id}.")
        return len(job.current().process_sets[process_set_id].ranks)

    return _lookup(size, name)


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> Tensor:
    """1 or 0; -1 before `init()`, and -2 for an unknown id."""

    def included() -> int:
        if job.running is None:
            return NOT_INITIALIZED
        members = job.running.process_sets.get(process_set_id)
        return UNKNOWN_SET if members is None else int(basics.rank() in members.ranks)

    return _lookup(included, name)


def local_size_op(name: str | None = None) -> Tensor:
    return _lookup(basics.local_size, name)


def rank_op(name: str | None = None) -> Tensor:
    return _lookup(basics.rank, name)


def local_rank_op(name: str | None = None) -> Tensor:
    return _lookup(basics.local_rank, name)
