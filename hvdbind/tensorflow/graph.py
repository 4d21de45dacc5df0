"""Collectives as nodes of a graph: Horovod's own on the Horovod engine, and else our kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from hvdbind.common import collectives
from hvdbind.common.basics import engine_name
from hvdbind.common.collectives import Call
from hvdbind.common.process_sets import ProcessSet, own_members
from hvdbind.contract import settings
from hvdbind.contract.engine import Request
from hvdbind.contract.framework import Spec, Tensor
from hvdbind.contract.ops import ALLREDUCE, ALLTOALL, BARRIER, BROADCAST
from hvdbind.tensorflow import kernel, naming
from hvdbind.tensorflow.adapter import TENSORFLOW, TensorFlow, check_is_tensor
from hvdbind.tensorflow.kernel import JOIN, Instruction
from hvdbind.tensorflow.tracing import as_written

FENCE = ("fence",)


class _Symbolic(TensorFlow):
    """For the checks that can be made while tracing. Those that need sizes run with the op."""

    def describe(self, tensor: Tensor, in_place: bool) -> Spec:
        check_is_tensor(tensor)
        return tensor.dtype.base_dtype.name, () if tensor.shape.rank == 0 else (0,), "cpu"


def check(call: Call, tensors: Sequence[Tensor]) -> Call:
    """Raises for what is known to be wrong, and settles the op's name."""
    _refuse_xla()
    _draft(call, tensors)
    if engine_name() == "horovod":
        return call
    return call._replace(name=naming.graph_name(call, tensors[0]))


def _draft(call: Call, tensors: Sequence[Tensor]) -> Request:
    unique = call._replace(name=call.name or "draft", splits=None)  # an unnamed one would count
    return collectives.prepare(_Symbolic(), unique, tensors)


def _refuse_xla() -> None:
    horovod_can = engine_name() == "horovod" and settings.horovod_xla_ops()
    if tf.__internal__.get_enclosing_xla_context() is not None and not horovod_can:
        raise ValueError(
            "A collective cannot run under jit_compile=True. Compile the computation as a function "
            "of its own and call the collective outside it, or pass jit_compile=False."
        )


def node(call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Takes a call that `check` has returned."""
    request = _draft(call, tensors)
    splits = tf.zeros([0], tf.int64) if call.splits is None else _as_splits(call.splits)
    if engine_name() == "horovod":
        options = {
            "name": call.name,
            "ignore_name_scope": call.hints.get("ignore_name_scope", False),
        }
        if call.kind == ALLTOALL:
            options["splits"] = tf.cast(splits, tf.int32)
        return collectives.submit(request._replace(hints={"node": options})).wait()
    instruction = Instruction(
        request.kind, request.members.id, request.name, request.op,
        request.prescale, request.postscale, request.root, not naming.has_program_order(),
    )  # fmt: skip
    *results, counts = _create(instruction, tensors, splits, instruction[:3])
    for result, tensor in zip(results, tensors):
        keeps_rows = call.kind in (ALLREDUCE, BROADCAST) or tensor.shape.rank is None
        result.set_shape(tensor.shape if keeps_rows else [None, *tensor.shape[1:]])
    counts.set_shape([len(request.members.ranks) if call.kind == ALLTOALL else 0])
    return [*results, counts] if call.kind == ALLTOALL else results


def _as_splits(splits: Any) -> Tensor:
    splits = tf.convert_to_tensor(splits, dtype_hint=tf.int64)
    if not splits.dtype.is_integer or splits.shape.rank not in (1, None):
        raise ValueError(f"splits must be a flat sequence of integers, not {splits!r}.")
    return tf.cast(splits, tf.int64)


def _create(
    instruction: Instruction, tensors: Sequence[Tensor], splits: Tensor, written: tuple[Any, ...]
) -> list[Tensor]:
    keys = dict.fromkeys([written, FENCE]) if naming.has_program_order() else ()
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
        op = graph.create_op(kernel.op_type(), inputs, [*dtypes, tf.int32], attrs=attrs)
    return list(op.outputs)


@as_written
def join() -> Tensor:
    _refuse_xla()
    if engine_name() == "horovod":
        last = tf.numpy_function(lambda: np.int32(collectives.join()), [], tf.int32)
    else:
        (last,) = _create(Instruction(JOIN, 0), [], tf.zeros([0], tf.int64), FENCE)
    return tf.reshape(last, [])


@as_written
def barrier(process_set: ProcessSet) -> Tensor:
    def meet() -> bool:
        collectives.run(TENSORFLOW, Call(BARRIER, None, process_set), ())
        return True

    _refuse_xla()
    if engine_name() == "horovod":
        return tf.numpy_function(meet, [], tf.bool).op
    instruction = Instruction(BARRIER, own_members(process_set).id)
    return _create(instruction, [], tf.zeros([0], tf.int64), FENCE)[0].op
