"""Sharing variables and Python objects between ranks.

The collectives on objects run outside any graph, so their `session` is not needed, and unused.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any, Callable

import tensorflow as tf

from hvdbind.common import objects
from hvdbind.common.process_sets import ProcessSet, global_process_set
from hvdbind.contract.framework import Tensor
from hvdbind.tensorflow import naming
from hvdbind.tensorflow.adapter import TENSORFLOW
from hvdbind.tensorflow.mpi_ops import broadcast_
from hvdbind.training.buckets import natural_order, partition


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the `obj` of the global rank `root_rank` on every member of `process_set`.

    Calls pair up by `name`, or else by their order. `session` has no effect. If the object cannot
    be pickled, the root raises that error and the others HorovodInternalError.
    """
    return objects.broadcast_object(TENSORFLOW, obj, root_rank, name, process_set)


def broadcast_object_fn(
    root_rank: int = 0,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Callable[[Any], Any]:
    """Returns `broadcast_object` as a function of the object alone."""
    return partial(broadcast_object, root_rank=root_rank, name=name, process_set=process_set)


def allgather_object(
    obj: Any,
    session: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Returns a list of every rank's `obj`. The rest is as in `broadcast_object`."""
    return objects.allgather_object(TENSORFLOW, obj, name, process_set)


def broadcast_variables(
    variables: Iterable[Tensor],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
    inplace: bool = False,
) -> Any:
    """Overwrites `variables` with those of `root_rank`. In a graph, returns the op.

    `process_set` and the errors are those of `broadcast`. `inplace` has no effect. Horovod offers
    it to save memory, which going by buckets does here.
    """
    listed = list(variables)
    if not naming.has_program_order():  # TF1 programs may build theirs in any order
        listed.sort(key=lambda variable: natural_order(variable.name))
    assigned: list[Tensor] = []
    for number, bucket in enumerate(partition(listed, None, _nbytes)):
        with tf.control_dependencies(assigned):
            assigned = broadcast_(list(bucket), root_rank, f"variables.{number}", process_set)
    return None if tf.executing_eagerly() else tf.group(assigned)


def _nbytes(variable: Tensor) -> int:
    return int(
        (tf.TensorShape(variable.shape).num_elements() or 0) * tf.as_dtype(variable.dtype).size
    )


def broadcast_global_variables(root_rank: int) -> Any:
    """Returns the op that gives a TF1 graph's variables the values of `root_rank`.

    Raises RuntimeError in eager code.
    """
    if tf.executing_eagerly():
        raise RuntimeError(
            "hvd.broadcast_global_variables() does not support eager execution, which has no "
            "global variables. Pass yours to hvd.broadcast_variables()."
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):
    """Broadcasts all global variables once a TF1 session has initialised or restored them.

    `root_rank` is the rank to copy from, and `device` places the ops of the Horovod engine.
    """

    def __init__(self, root_rank: int, device: str = "") -> None:
        self.root_rank = root_rank
        self.device = device
        self.bcast_op: Any = None

    def begin(self) -> None:
        if self.bcast_op is None or self.bcast_op.graph is not tf.compat.v1.get_default_graph():
            with tf.device(self.device):
                self.bcast_op = broadcast_global_variables(self.root_rank)

    def after_create_session(self, session: Any, coord: Any) -> None:
        session.run(self.bcast_op)
