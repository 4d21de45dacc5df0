"""Collectives as nodes of a graph: Horovod's own on the Horovod engine, and else our kernel."""

from __future__ import annotations

import json
import threading
from array import array
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, Callable, NamedTuple, cast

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
from hvdbind.contract.engine import NotifyingHandle, Submission
from hvdbind.contract.framework import Framework, Shape, Spec, Tensor
from hvdbind.contract.ops import ALLREDUCE, ALLTOALL, BARRIER, BROADCAST, JOIN
from hvdbind.tensorflow import c_api, compiled, naming, python_op
from hvdbind.tensorflow.adapter import TENSORFLOW, TensorFlow, check_is_tensor
from hvdbind.tensorflow.c_api import Buffer, Run
from hvdbind.tensorflow.naming import FENCE
from hvdbind.tensorflow.tracing import as_written, is_saving_a_gradient

# What the native engine's graph op does when it runs.
#
# It submits and returns at once, and the engine finishes it. So it never holds one of TensorFlow's
# threads, and ops may become ready in any order.

OP_TYPE = "HvdbindCollective"


class Instruction(NamedTuple):
    """What a node does. It travels as a constant input, so that the kernel needs no state.

    Saved graphs hold these, so a new field goes last and has a default.
    """

    kind: str
    process_set_id: int
    name: str = ""
    op: int | None = None
    prescale: float = 1.0
    postscale: float = 1.0
    root: int = 0
    per_iteration: bool = False  # for a TF1 loop, whose iterations may overlap
    ranks: list[int] | None = None  # of a subset, whose id may change in an elastic job

    def encode(self) -> list[int]:
        return list(json.dumps(self).encode())


class _Operand(NamedTuple):
    """An input or a result, with the run that owns its memory."""

    run: Run
    buffer: Buffer


class _Operands(Framework):
    name = "tensorflow"
    allocates_once = True

    def describe(self, tensor: _Operand, in_place: bool) -> Spec:
        return Spec(tensor.buffer.dtype.name, tensor.buffer.shape, "cpu")

    def allocate(self, like: _Operand, shape: Shape) -> _Operand:
        run, buffer = like
        return _Operand(run, run.allocate(buffer.position, buffer.dtype, shape))

    def address(self, staged: _Operand) -> int:
        return staged.buffer.address


class _Summands(_Operands):
    """An allreduce may work in place, which spares it new memory and the faults on its pages."""

    def allocate(self, like: _Operand, shape: Shape) -> _Operand:
        return _Operand(like.run, like.run.overwrite(like.buffer))


_OPERANDS, _SUMMANDS = _Operands(), _Summands()


@lru_cache(maxsize=4096)
def _decode(text: bytes) -> tuple[Call, bool]:
    node = Instruction(*json.loads(text))
    if node.ranks:
        process_set = restore_set(node.ranks)
    else:
        process_set = ProcessSet([])
        process_set.process_set_id = node.process_set_id
    call = Call(node.kind, node.name, process_set, node.op, None, node.prescale, node.postscale)
    return call._replace(root_rank=node.root), node.per_iteration


def _begin(run: Run) -> None:
    count = run.output_count - 1
    call, per_iteration = _decode(run.input(count).read())
    if call.kind in (JOIN, BARRIER):
        threading.Thread(target=_end, args=(run, partial(_meet, call)), daemon=True).start()
        return
    if per_iteration and run.iteration() > 0:
        call = call._replace(name=f"{call.name}.iteration.{run.iteration()}")
    if call.kind == ALLTOALL:
        call = call._replace(splits=array("q", run.input(count + 1).read()))
    inputs = [_Operand(run, run.input(position)) for position in range(count)]
    framework = _SUMMANDS if call.kind == ALLREDUCE else _OPERANDS
    handle = cast(NotifyingHandle, collectives.start(framework, call, inputs))
    handle.when_done(partial(_end, run, lambda: next(iter(handle.wait()[count:]), ())))


def _meet(call: Call) -> Sequence[int]:
    if call.kind == JOIN:
        return [collectives.join()]
    return collectives.run(_OPERANDS, call, [])


def _end(run: Run, counts: Callable[[], Sequence[int]]) -> None:
    run.finish(lambda: array("i", counts()).tobytes(), tf.int32)


# On import, since a saved graph may need it. Floats get their gradients from gradients.py.
c_api.define_op(
    OP_TYPE,
    {
        "Attr": ["T: list(type) >= 0", "N: int >= 0"],
        # Tokens only order the op (naming.py). `counts` has an alltoall's or a join's numbers.
        "Input": ["tensors: T", "instruction: uint8", "splits: int64", "tokens: N * resource"],
        "Output": ["results: T", "counts: int32"],
    },
    _begin,
)


# The nodes.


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
        op = graph.create_op(OP_TYPE, inputs, [*dtypes, tf.int32], attrs=attrs)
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
