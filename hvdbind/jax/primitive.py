"""A collective as a primitive, with its rules for `jit`, `grad` and `vmap`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, Callable, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad, batching

from hvdbind.common import collectives, gradients, job
from hvdbind.common.collectives import Call
from hvdbind.contract.framework import Tensor
from hvdbind.contract.ops import (
    ALLREDUCE,
    ALLTOALL,
    BROADCAST,
    OP_NAMES,
    REDUCESCATTER,
    Adasum,
    Average,
    Sum,
)
from hvdbind.jax.adapter import JAX, to_devices
from hvdbind.jax.internals import is_tracing, ordered_primitive
from hvdbind.xla import ffi
from hvdbind.xla.collectives import instruction, result_shapes

_collective = ordered_primitive("hvdbind_collective")


class Rider(NamedTuple):
    """What an allreduce of gradients does besides. Such an op works in the memory of its inputs."""

    instruction: Callable[[str], str]  # from the call's structure, in place of the usual one
    operands: Sequence[Tensor]  # which come last, and have no results and no derivatives


def apply(
    call: Call, arrays: Sequence[Tensor], rows: Sequence[int] | None = None,
    rider: Rider | None = None,
) -> list[Tensor]:  # fmt: skip
    """`rows` are those of the results, where they do not follow from the inputs'."""
    if not (rider or is_tracing()):
        return _run(*arrays, call=call)
    checked = collectives.prepare(JAX, call._replace(name=call.name or "draft"), arrays)
    if call.splits is not None:
        raise ValueError(
            "An alltoall with splits cannot be traced, since its result has no fixed shape. "
            "Leave them out to send equal parts, or call it outside jit, grad and vmap."
        )
    shapes = result_shapes(checked, [array.shape for array in arrays], rows)
    plain = Call(
        call.kind, call.name, call.process_set, checked.op, None,
        checked.prescale, checked.postscale, checked.root, exact_gradient=True,
        structure=call.structure, hints=_NO_HINTS,
    )  # fmt: skip
    rider = rider or Rider(partial(instruction, checked, call.name, call.process_set), ())
    results = _collective.bind(
        *arrays,
        *rider.operands,
        call=plain,
        instruction=rider.instruction(call.structure),
        results=tuple(ShapedArray(shape, array.dtype) for shape, array in zip(shapes, arrays)),
    )
    return [*results, jnp.array(checked.splits)] if call.kind == ALLTOALL else list(results)


class _NoHints(dict[str, Any]):
    """JAX hashes a primitive's parameters."""

    __hash__ = object.__hash__  # type: ignore[assignment]


_NO_HINTS = _NoHints()


def _run(*arrays: Tensor, call: Call) -> list[Tensor]:
    return to_devices(collectives.run(JAX, call, list(arrays)), arrays)


def _evaluate(*arrays: Tensor, call: Call, instruction: str, results: Any) -> list[Tensor]:
    """With a rider, or under a bare `grad` or `vmap`, where an allgather's rows may differ."""
    if len(arrays) == len(results):
        return _run(*arrays, call=call)[: len(arrays)]
    job.in_order()
    return to_devices(ffi.run_on_arrays(instruction, arrays, results), arrays[: len(results)])


def _jvp(primals: Sequence[Tensor], tangents: Sequence[Any], call: Call, **params: Any) -> Any:
    if call.op not in (Average, Sum):
        raise NotImplementedError(
            f"{call.kind} with {OP_NAMES[call.op or 0]} has no derivative. "
            "Apply jax.lax.stop_gradient to its input."
        )
    results = _collective.bind(*primals, call=call, **params)
    inexact = [jnp.issubdtype(primal.dtype, jnp.inexact) for primal in primals[: len(results)]]
    # A peer's input may have a tangent where this rank's has none, so zeros go too.
    moving = [ad.instantiate_zeros(tangent) for tangent, used in zip(tangents, inexact) if used]
    rows = [len(result) if result.ndim else 0 for result, used in zip(results, inexact) if used]
    moved = iter(apply(call, moving, rows))
    zeros = (ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results)
    return results, [next(moved) if used else zero for zero, used in zip(zeros, inexact)]


def _transpose(cotangents: Sequence[Any], *inputs: Any, call: Call, **_: Any) -> list[Any]:
    if all(type(cotangent) is ad.Zero for cotangent in cotangents):
        return [None] * len(inputs)
    is_linear = list(map(ad.is_undefined_primal, inputs))
    shapes = [x.aval.shape if linear else x.shape for x, linear in zip(inputs, is_linear)]
    rows = [shape[0] if shape else 0 for shape in shapes]
    grads = list(map(ad.instantiate_zeros, cotangents))
    calculus = Calculus(rows if call.kind == REDUCESCATTER else None)
    found = gradients.backward(calculus, call, grads, rows, None)
    return [grad if linear else None for grad, linear in zip(found, is_linear)]


class Calculus(gradients.Calculus):
    def __init__(self, gathered_rows: Sequence[int] | None = None) -> None:
        self._rows = gathered_rows

    def apply(self, call: Call, tensors: Sequence[Tensor]) -> list[Tensor]:
        return apply(call, tensors, self._rows)

    def vector(self, counts: Sequence[int]) -> Tensor:
        return jnp.array([counts], jnp.int32)

    def offsets(self, counts: Tensor, member: int) -> list[Tensor]:
        return list(counts[:member].sum(0))

    def take_rows(self, tensor: Tensor, start: Tensor, rows: int) -> Tensor:
        return jax.lax.dynamic_slice_in_dim(tensor, start, rows)

    def pad_rows(self, tensor: Tensor, rows: int) -> Tensor:
        return jnp.pad(tensor, [(0, rows - len(tensor)), *[(0, 0)] * (tensor.ndim - 1)])

    def zero_unless(self, condition: bool, tensor: Tensor) -> Tensor:
        return jnp.where(condition, tensor, 0)


def _batch(
    operands: Sequence[Tensor], axes: Sequence[int | None], call: Call, instruction: str,
    results: Any,
) -> Any:  # fmt: skip
    """One op moves the whole batch, with the batch's axis in the same place on every rank."""
    if call.op == Adasum:
        raise NotImplementedError("Adasum would mix the examples of a vmap. Use jax.lax.map.")
    arrays, axes, others = operands[: len(results)], axes[: len(results)], operands[len(results) :]
    rider = Rider(lambda _: instruction, others) if others else None
    place = 0 if call.kind in (ALLREDUCE, BROADCAST) else 1
    moved = [x if axis is None else jnp.moveaxis(x, axis, place) for x, axis in zip(arrays, axes)]
    outputs = apply(call, moved, [result.shape[0] for result in results] if place else None, rider)
    return outputs[: len(arrays)], [None if axis is None else place for axis in axes]


_collective.def_impl(_evaluate)
ad.primitive_jvps[_collective] = _jvp
ad.primitive_transposes[_collective] = _transpose
batching.primitive_batchers[_collective] = _batch
