"""Collectives as nodes of a graph: Horovod's own on the Horovod engine, and else our kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from hvdbind.bootstrap import settings
from hvdbind.common import collectives
from hvdbind.common.basics import engine_name
from hvdbind.common.collectives import Call
from hvdbind.common.process_sets import (
    ProcessSet,
    global_process_set,
    members_of,
    own_members,
    restore_set,
    store_set,
)
from hvdbind.contract.engine import Submission
from hvdbind.contract.framework import Spec, Tensor
from hvdbind.contract.ops import ALLREDUCE, ALLTOALL, BARRIER, BROADCAST, JOIN
from hvdbind.tensorflow import compiled, kernel, naming, python_op
from hvdbind.tensorflow.adapter import TENSORFLOW, TensorFlow, check_is_tensor
from hvdbind.tensorflow.kernel import Instruction
from hvdbind.tensorflow.naming import FENCE
from hvdbind.tensorflow.saving import is_saving_a_gradient
from hvdbind.tensorflow.tracing import as_written


class _Symbolic(TensorFlow):
    """For the checks that can be made while tracing. Those that need sizes run with the op."""

    def describe(self, tensor: Tensor, in_place: bool) -> Spec:
        check_is_tensor(tensor)
        return Spec(tensor.dtype.base_dtype.name, () if tensor.shape.rank == 0 else (0,), "cpu")


def check(call: Call, tensors: Sequence[Tensor]) -> Call:
    """Raises for what is known to be wrong, and settles the op's name."""
    _draft(call, tensors)
    compiled.check(call, tensors)
    if engine_name() == "horovod":
        return call
    return call._replace(name=naming.graph_name(call, tensors[0]))


def _draft(call: Call, tensors: Sequence[Tensor]) -> Submission:
    unique = call._replace(name=call.name or "draft", splits=None)  # an unnamed one would count
    if follows_membership(call.process_set):  # the op checks that when it runs
        unique = unique._replace(process_set=global_process_set)
    return collectives.prepare(_Symbolic(), unique, tensors)


def follows_membership(process_set: ProcessSet) -> bool:
    """Whether this process may enter or leave the set after a graph is traced."""
    if tf.executing_eagerly() or not settings.is_elastic() or engine_name() == "horovod":
        return False
    return members_of(process_set).id != 0


def node(call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Takes a call that `check` has returned."""
    submission = _draft(call, tensors)
    if compiled.is_on():
        return compiled.node(
            call, submission._replace(members=members_of(call.process_set)), tensors
        )
    splits = tf.zeros([0], tf.int64) if call.splits is None else _as_splits(call.splits)
    if engine_name() == "horovod":
        options = {
            "name": call.name,
            "ignore_name_scope": call.hints.get("ignore_name_scope", False),
        }
        if call.kind == ALLTOALL:
            options["splits"] = tf.cast(splits, tf.int32)
        return collectives.submit(submission._replace(hints={"node": options})).wait()
    members = members_of(call.process_set)
    instruction = Instruction(
        submission.kind, members.id, submission.name, submission.op,
        submission.prescale, submission.postscale, submission.root,
        not naming.has_program_order(), store_set(call.process_set),
    )  # fmt: skip
    *results, counts = _create(instruction, tensors, splits, instruction[:3])
    for result, tensor in zip(results, tensors):
        keeps_rows = call.kind in (ALLREDUCE, BROADCAST) or tensor.shape.rank is None
        result.set_shape(tensor.shape if keeps_rows else [None, *tensor.shape[1:]])
    ranks = None if settings.is_elastic() else len(members.ranks)
    counts.set_shape([ranks if call.kind == ALLTOALL else 0])
    return [*results, counts] if call.kind == ALLTOALL else results


def _as_splits(splits: Any) -> Tensor:
    splits = tf.convert_to_tensor(splits, dtype_hint=tf.int64)
    if not splits.dtype.is_integer or splits.shape.rank not in (1, None):
        raise ValueError(f"splits must be a flat sequence of integers, not {splits!r}.")
    return tf.cast(splits, tf.int64)


def _create(
    instruction: Instruction, tensors: Sequence[Tensor], splits: Tensor, written: tuple[Any, ...]
) -> list[Tensor]:
    # In a function, ops without tokens keep the program's order among all that have state.
    has_tokens = naming.has_program_order() and not is_saving_a_gradient()
    keys = dict.fromkeys([written, FENCE]) if has_tokens else ()
    tokens = [naming.token(*key) for key in keys]
    inputs = [*tensors, tf.constant(instruction.encode(), tf.uint8), splits, *tokens]
    dtypes = [tensor.dtype.base_dtype for tensor in tensors]
    value = tf.compat.v1.AttrValue
    attrs = {
        "T": value(list={"type": [dtype.as_datatype_enum for dtype in dtypes]}),
        "N": value(i=len(tokens)),
        "_read_only_resource_inputs": value(list={"i": [len(inputs) - 1] * (len(tokens) == 2)}),
    }
    with tf.device("CPU:0"):
        graph = tf.compat.v1.get_default_graph()
        op = graph.create_op(kernel.OP_TYPE, inputs, [*dtypes, tf.int32], attrs=attrs)
    return list(op.outputs)


@python_op.register("join", may_block=lambda *_: True)
def _join(inputs: Any) -> list[int]:
    return [collectives.join()]


@python_op.register("barrier", may_block=lambda *_: True)
def _barrier(inputs: Any, ranks: list[int] | None) -> list[int]:
    collectives.run(TENSORFLOW, Call(BARRIER, None, restore_set(ranks)), ())
    return []


@as_written
def join() -> Tensor:
    compiled.check(Call(JOIN), ())
    if engine_name() == "horovod" or compiled.is_on():
        last = tf.cast(python_op.call(_join), tf.int32)
    else:
        (last,) = _create(Instruction(JOIN, 0), [], tf.zeros([0], tf.int64), FENCE)
    return tf.reshape(last, [])


@as_written
def barrier(process_set: ProcessSet) -> Tensor:
    compiled.check(Call(BARRIER), ())
    members, ranks = own_members(process_set), store_set(process_set)
    if engine_name() == "horovod" or compiled.is_on():
        return python_op.call(_barrier, ranks).op
    instruction = Instruction(BARRIER, members.id, ranks=ranks)
    return _create(instruction, [], tf.zeros([0], tf.int64), FENCE)[0].op
