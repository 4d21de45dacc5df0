"""What the native engine's graph op does when it runs.

It submits and returns at once, and the engine finishes it. So it never holds one of TensorFlow's
threads, and ops may become ready in any order.
"""

from __future__ import annotations

import json
import threading
from array import array
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Callable, NamedTuple, cast

import tensorflow as tf

from hvdbind.common import collectives
from hvdbind.common.collectives import Call
from hvdbind.common.process_sets import ProcessSet, restore_set
from hvdbind.contract.engine import NotifyingHandle
from hvdbind.contract.framework import Framework, Shape, Spec
from hvdbind.contract.ops import ALLREDUCE, ALLTOALL, BARRIER, JOIN
from hvdbind.tensorflow import c_api
from hvdbind.tensorflow.c_api import Buffer, Run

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
