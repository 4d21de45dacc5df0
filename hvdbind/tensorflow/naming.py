"""Names and order for the native engine's graph ops.

A name must not depend on what else a rank has traced, so it leaves out the counters that
TensorFlow and Keras append to theirs, and counts only within the op's own graph.

Names then repeat, as when a function is called twice. TensorFlow runs the ops that write to a
resource in program order, across calls and loops, so each name has a resource, its token, that its
ops claim to write. Ops with different names are free to run in any order. Every op also reads one
common token, the fence, which a join or a barrier writes.
"""

from __future__ import annotations

import re
import weakref
from collections import Counter
from functools import cache
from typing import Any

import tensorflow as tf

from hvdbind.common.collectives import Call
from hvdbind.contract.framework import Tensor
from hvdbind.tensorflow.tracing import save_with_functions

FENCE = ("fence",)

_uses: weakref.WeakKeyDictionary[Any, Counter[object]] = weakref.WeakKeyDictionary()


def has_program_order() -> bool:
    """False in TF1, where only data and explicit dependencies order ops."""
    return bool(tf.compat.v1.executing_eagerly_outside_functions())


def graph_name(call: Call, first: Tensor) -> str:
    graph = tf.compat.v1.get_default_graph()
    if call.name:
        scope = "" if call.hints.get("ignore_name_scope") else tf.get_current_name_scope()
        name = f"{_without_counters(scope)}/{call.name}" if scope else call.name
    else:
        name = "noname" if has_program_order() else f"noname.{_without_counters(first.name)}"
    if call.name and has_program_order():
        return name
    while not has_program_order() and hasattr(graph, "outer_graph"):
        graph = graph.outer_graph
    uses, key = (
        _uses.setdefault(graph, Counter()),
        (call.kind, call.process_set.process_set_id, name),
    )
    uses[key] += 1
    return name if uses[key] == 1 else f"{name}#{uses[key]}"


def _without_counters(path: str) -> str:
    return re.sub(r"_\d+(?=[/:]|$)", "", path)


class _Token(tf.saved_model.experimental.TrackableResource):
    def __init__(self, name: str) -> None:
        super().__init__("CPU:0")
        self._name = name

    def _create_resource(self) -> Tensor:
        return tf.raw_ops.VarHandleOp(dtype=tf.bool, shape=[], shared_name=self._name)

    def _initialize(self) -> None:
        """Compiled code reads and writes the fence in earnest."""
        tf.raw_ops.AssignVariableOp(resource=self.resource_handle, value=tf.constant(False))


@cache
def _token(key: tuple[object, ...]) -> _Token:
    with tf.init_scope():
        resource = _Token(f"hvdbind{key}")
        save_with_functions(resource)
        resource._initialize()
    return resource


def token(*key: object) -> Tensor:
    return _within_reach(tf.compat.v1.get_default_graph(), _token(key).resource_handle)


def _within_reach(graph: Any, handle: Tensor) -> Tensor:
    """The gradient of a loop or a branch takes resources only from the graph around it."""
    if not hasattr(graph, "_forward_graph"):
        return handle
    return graph.outer_graph.capture(_within_reach(graph.outer_graph, handle))
