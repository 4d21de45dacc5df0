"""What the native engine's graph op does when it runs.

It submits and returns at once, and the engine finishes it. So it never holds one of TensorFlow's
threads, and ops may become ready in any order.
"""

from __future__ import annotations

import ctypes
import json
import threading
from array import array
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any, Callable, NamedTuple, cast

import tensorflow as tf

from hvdbind.common import collectives
from hvdbind.common.collectives import Call
from hvdbind.common.process_sets import ProcessSet
from hvdbind.contract.engine import NotifyingHandle
from hvdbind.contract.framework import Shape, Spec
from hvdbind.contract.ops import ALLTOALL, BARRIER
from hvdbind.tensorflow import c_api
from hvdbind.tensorflow.c_api import Buffer, Run

JOIN = "join"


class Instruction(NamedTuple):
    """What a node does. It travels as a constant input, so that the kernel needs no state."""

    kind: str
    process_set_id: int
    name: str = ""
    op: int | None = None
    prescale: float = 1.0
    postscale: float = 1.0
    root: int = 0
    per_iteration: bool = False  # for a TF1 loop, whose iterations may overlap

    def encode(self) -> list[int]:
        return list(json.dumps(self).encode())


@cache
def op_type() -> str:
    name = "HvdbindCollective"
    specs = {
        "Attr": ["T: list(type) >= 0", "N: int >= 0"],
        # Tokens only order the op (naming.py). `counts` has an alltoall's or a join's numbers.
        "Input": ["tensors: T", "instruction: uint8", "splits: int64", "tokens: N * resource"],
        "Output": ["results: T", "counts: int32"],
    }
    c_api.define_op(name, specs, _begin)
    tf.no_gradient(name)  # floats get theirs from gradients.py
    return name


class _Buffers:
    """The Framework interface over one run's memory."""

    name = "tensorflow"

    def __init__(self, run: Run) -> None:
        self._run = run

    def describe(self, tensor: Buffer, in_place: bool) -> Spec:
        return tensor.dtype.name, tensor.shape, "cpu"

    def stage(self, tensor: Buffer) -> Buffer:
        return tensor

    def allocate(self, like: Buffer, shape: Shape) -> Buffer:
        return self._run.allocate(like.position, like.dtype, shape)

    def address(self, staged: Buffer) -> int:
        return staged.address

    def deliver(self, staged: Buffer, original: Buffer, in_place: bool) -> Buffer:
        return staged

    def from_numpy(self, array: Any) -> Any:
        return array

    def to_numpy(self, tensor: Any) -> Any:
        return tensor


@lru_cache(maxsize=4096)
def _decode(text: bytes) -> tuple[Call, bool]:
    kind, set_id, name, op, prescale, postscale, root, per_iteration = json.loads(text)
    process_set = ProcessSet([])
    process_set.process_set_id = set_id
    return Call(kind, name, process_set, op, None, prescale, postscale, root), per_iteration


def _begin(run: Run) -> None:
    try:
        count = run.output_count - 1
        call, per_iteration = _decode(run.input(count).read())
        if call.kind in (JOIN, BARRIER):
            threading.Thread(
                target=_end, args=(run, partial(_meet, run, call)), daemon=True
            ).start()
            return
        if per_iteration and run.iteration() > 0:
            call = call._replace(name=f"{call.name}.iteration.{run.iteration()}")
        if call.kind == ALLTOALL:
            call = call._replace(splits=array("q", run.input(count + 1).read()))
        inputs = [run.input(position) for position in range(count)]
        handle = cast(NotifyingHandle, collectives.start(_Buffers(run), call, inputs))
    except Exception as error:
        _fail(run, error)
    else:
        handle.when_done(partial(_end, run, lambda: next(iter(handle.wait()[count:]), ())))


def _meet(run: Run, call: Call) -> Sequence[int]:
    if call.kind == JOIN:
        return [collectives.join()]
    return collectives.run(_Buffers(run), call, ())


def _end(run: Run, outcome: Callable[[], Sequence[int]]) -> None:
    try:
        counts = array("i", outcome()).tobytes()
        output = run.allocate(run.output_count - 1, tf.int32, (len(counts) // 4,))
        ctypes.memmove(output.address, counts, len(counts))
    except Exception as error:
        _fail(run, error)
    else:
        run.finish()


def _fail(run: Run, error: Exception) -> None:
    invalid = isinstance(error, (ValueError, TypeError))
    run.finish(tf.errors.INVALID_ARGUMENT if invalid else tf.errors.FAILED_PRECONDITION, str(error))
