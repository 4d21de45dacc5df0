"""Sharing variables and Python objects between ranks.

The collectives on objects run outside any graph, so their `session` is not needed, and unused.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Callable

import numpy as np
import tensorflow as tf

from hvdbind.common import objects
from hvdbind.common.basics import engine_name, rank
from hvdbind.common.collectives import Call
from hvdbind.common.process_sets import ProcessSet, global_process_set
from hvdbind.contract.framework import Tensor
from hvdbind.contract.ops import BROADCAST, ITEM_BYTES
from hvdbind.tensorflow import naming
from hvdbind.tensorflow.accumulation import LOCAL_SUMS
from hvdbind.tensorflow.adapter import TENSORFLOW
from hvdbind.tensorflow.gradients import plain
from hvdbind.tensorflow.mpi_ops import broadcast_
from hvdbind.training.buckets import natural_order, partition

_NOT_ON_HOROVOD = ("uint32", "uint64", "complex64", "complex128")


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

    They may have any dtype, and a tf.random.Generator stands for its state. `process_set` and the
    errors are those of `broadcast`. `inplace` has no effect. Horovod offers it to save memory,
    which going by buckets does here.
    """
    listed = [each.state if isinstance(each, tf.random.Generator) else each for each in variables]
    if not naming.has_program_order():
        sums = set(tf.compat.v1.get_collection(LOCAL_SUMS))
        listed = [variable for variable in listed if variable.name not in sums]
        # TF1 programs may build theirs in any order.
        listed.sort(key=lambda variable: natural_order(variable.name))
    assigned: list[Tensor] = []
    for number, bucket in enumerate(partition(list(filter(_is_plain, listed)), None, _nbytes)):
        with tf.control_dependencies(assigned):
            assigned = broadcast_(list(bucket), root_rank, f"variables.{number}", process_set)
    if others := [variable for variable in listed if not _is_plain(variable)]:
        with tf.control_dependencies(assigned):
            assigned = _broadcast_serialized(others, root_rank, process_set)
    return None if tf.executing_eagerly() else tf.group(assigned)


def _is_plain(variable: Tensor) -> bool:
    """Whether it can travel as it is, or is no variable at all, which `broadcast_` objects to."""
    if not hasattr(variable, "assign"):
        return True
    dtype = tf.as_dtype(variable.dtype).base_dtype.name
    is_carried = dtype in ITEM_BYTES and not (
        dtype in _NOT_ON_HOROVOD and engine_name() == "horovod"
    )
    return is_carried and bool(tf.TensorShape(variable.shape).is_fully_defined())


def _broadcast_serialized(variables: list[Tensor], root: int, process_set: ProcessSet) -> list[Any]:
    """For strings and the like, and for variables whose shapes may differ between the ranks."""

    def from_root(tensor: Tensor, part: str) -> Tensor:
        return plain(Call(BROADCAST, f"variables.{part}", process_set, root_rank=root), [tensor])[0]

    texts = [tf.io.serialize_tensor(tf.convert_to_tensor(variable)) for variable in variables]
    own = tf.io.decode_raw(tf.io.serialize_tensor(tf.stack(texts)), tf.uint8)
    length = from_root(tf.size(own), "length")
    octets = from_root(tf.pad(own, [[0, length]])[:length], "serialized")
    characters = tf.gather([bytes([octet]) for octet in range(256)], tf.cast(octets, tf.int32))
    received = tf.io.parse_tensor(tf.strings.reduce_join(characters), tf.string)
    return [
        variable.assign(tf.io.parse_tensor(text, tf.as_dtype(variable.dtype).base_dtype))
        for variable, text in zip(variables, tf.unstack(received, len(variables)))
    ]


def _nbytes(variable: Tensor) -> int:
    return int(tf.TensorShape(variable.shape).num_elements() * tf.as_dtype(variable.dtype).size)


def broadcast_global_variables(root_rank: int) -> Any:
    """Returns the op that gives a TF1 graph's variables the values of `root_rank`.

    It covers the variables that exist when it is called, so call it after `minimize`. Raises
    RuntimeError in eager code.
    """
    if tf.executing_eagerly():
        raise RuntimeError(
            "hvd.broadcast_global_variables() does not support eager execution, which has no "
            "global variables. Pass yours to hvd.broadcast_variables()."
        )
    return broadcast_variables(tf.compat.v1.global_variables(), root_rank)


class BroadcastGlobalVariablesHook(tf.compat.v1.train.SessionRunHook):
    """Broadcasts all global variables once a TF1 session has initialised or restored them.

    That includes the variables that later hooks make. `root_rank` is the rank to copy from, and
    `device` places the ops of the Horovod engine.
    """

    def __init__(self, root_rank: int, device: str = "") -> None:
        self.root_rank = root_rank
        self.device = device
        self.bcast_op: Any = None
        self._covered: set[str] | None = None  # by name, unless a subclass has made the op

    def begin(self) -> None:
        if self.bcast_op is None or self.bcast_op.graph is not tf.compat.v1.get_default_graph():
            with tf.device(self.device):
                self.bcast_op = broadcast_global_variables(self.root_rank)
            self._covered = {variable.name for variable in tf.compat.v1.global_variables()}

    def after_create_session(self, session: Any, coord: Any) -> None:
        # A later hook may have made variables, and by now the graph takes no more ops.
        session.run(self.bcast_op)
        if self._covered is None:
            return
        known = {*self._covered, *session.graph.get_collection(LOCAL_SUMS)}
        everything = session.graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
        late = {variable.name: variable for variable in everything if variable.name not in known}
        is_root = rank() == self.root_rank
        own = dict(zip(late, read(list(late.values()), session))) if is_root else None
        values = broadcast_object(own, self.root_rank, name="variables.late")
        shared = [name for name in late if name in values]  # a hook may run on one rank alone
        write([late[name] for name in shared], [values[name] for name in shared], session)


# Finding variables, and reading and writing them as arrays, in eager code or in a session.


def has_state(value: Any) -> bool:
    """Whether it is a variable or a generator, or lists variables as a module does."""
    return isinstance(value, tf.__internal__.tracking.Trackable) and (
        isinstance(value, tf.random.Generator)
        or any(hasattr(type(value), name) for name in ("assign", "variables"))
    )


def variables_in(owner: Any) -> list[Any]:
    """Also those of its generators, which a module does not list."""
    if hasattr(owner, "assign") and hasattr(owner, "shape"):  # an optimizer has the first too
        return [owner]
    if isinstance(owner, tf.random.Generator):
        return [owner.state]
    if not _is_built(getattr(owner, "inner_optimizer", owner)):
        raise ValueError(
            f"This {type(owner).__name__} has yet to make its variables, so a new worker could not "
            "take their values. Call its build() before making the state."
        )
    listed = owner.variables() if callable(owner.variables) else owner.variables
    parts = tf.train.TrackableView(owner).descendants()
    generators = [part for part in parts if isinstance(part, tf.random.Generator)]
    return [*listed, *(generator.state for generator in generators)]


def _is_built(owner: Any) -> bool:
    """Keras 2's optimizers have no flag for it."""
    if hasattr(owner, "_build_index_dict"):
        return hasattr(owner, "_index_dict")
    return bool(getattr(owner, "built", True))


def read(variables: Sequence[Any], session: Any) -> list[Any]:
    """Copies of the values. NumPy's own strings would lose the zeros at their end."""
    values = (
        session.run(list(variables)) if session and variables else [v.numpy() for v in variables]
    )
    return [np.array(value, object if isinstance(value, bytes) else None) for value in values]


def write(variables: Sequence[Any], values: Sequence[Any], session: Any) -> None:
    for variable, value in zip(variables, values):
        own = value.copy()  # a variable may take over the array's memory
        if session is None:
            variable.assign(own)
        else:  # by feeding its initializer, since the graph may be finalized
            session.run(variable.initializer, {variable.initializer.inputs[1]: own})
