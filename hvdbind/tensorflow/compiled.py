"""Collectives under `jit_compile=True`, and what keeps one from being compiled."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import tensorflow as tf

from hvdbind.bootstrap import settings
from hvdbind.common.basics import engine_name
from hvdbind.common.collectives import Call
from hvdbind.contract.engine import Submission
from hvdbind.contract.framework import Tensor
from hvdbind.contract.ops import ALLGATHER, ALLREDUCE, ALLTOALL
from hvdbind.tensorflow import xla
from hvdbind.tensorflow.saving import is_saving_a_gradient
from hvdbind.tensorflow.tracing import is_compiled, sizes_of
from hvdbind.xla.collectives import instruction, result_shapes

_causes: ContextVar[list[str] | None] = ContextVar("causes", default=None)


@contextmanager
def collecting_obstacles() -> Iterator[list[str]]:
    """For a caller that can do without XLA. Tracing goes on, and the list says why it must."""
    causes: list[str] = []
    token = _causes.set(causes)
    try:
        yield causes
    finally:
        _causes.reset(token)


def refuse(cause: str | None) -> None:
    """Raises if there is a cause and this code is being compiled."""
    if not (cause and is_compiled()):
        return
    if (causes := _causes.get()) is not None:
        causes.append(cause)
    elif not (engine_name() == "horovod" and settings.horovod_xla_ops()):
        raise ValueError(
            f"This collective cannot run under jit_compile=True: {cause}. Compile the computation "
            "as a function of its own and call the collective outside it, or pass "
            "jit_compile=False."
        )


def check(call: Call, tensors: Sequence[Tensor]) -> None:
    if not is_compiled():
        return
    refuse(xla.obstacle())
    if call.splits is not None:
        refuse("XLA needs a result's shape beforehand, which an alltoall with splits lacks")
    if any(tensor.shape.rank is None for tensor in tensors):
        refuse("a tensor has an unknown number of dimensions, which tf.ensure_shape can supply")
    if call.kind in (ALLGATHER, ALLTOALL) and _causes.get() is not None and not _known_rows(call):
        refuse(f"the ranks may {call.kind} different numbers of rows, which XLA cannot express")


def is_on() -> bool:
    """Whether the next op is to be a call of our handler, and not one of our kernels."""
    return is_compiled() and not (_causes.get() or is_saving_a_gradient() or xla.obstacle())


def with_rows(call: Call, rows: Sequence[Any]) -> Call:
    """For an allgather whose results' rows are known, though the ranks' parts may differ."""
    return call._replace(hints={"rows": rows})


def _known_rows(call: Call) -> Any:
    return call.hints.get("rows")


def node(call: Call, checked: Submission, tensors: Sequence[Tensor]) -> list[Tensor]:
    shapes = result_shapes(checked, list(map(sizes_of, tensors)), _known_rows(call))
    wanted = [xla.Result(tensor.dtype, shape) for tensor, shape in zip(tensors, shapes)]
    in_place = call.kind == ALLREDUCE and call.hints.get("gradients", False)
    results = xla.call(instruction(checked, call.name, call.process_set), tensors, wanted, in_place)
    if call.kind == ALLTOALL:
        members = len(checked.members.ranks)
        results.append(tf.fill([members], shapes[0][0] // members))
    return results
