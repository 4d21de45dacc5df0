"""A send, a recv or a sendrecv as a primitive, with its rules for `jit`, `grad` and `vmap`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad, batching

from hvdbind.common import validation
from hvdbind.common.messages import NO_GRADIENT_OF_A_MESSAGE, Route
from hvdbind.contract.framework import Spec, Tensor
from hvdbind.contract.ops import RECV, SEND
from hvdbind.jax.adapter import JAX, as_array, to_devices
from hvdbind.jax.internals import ordered_primitive
from hvdbind.xla import ffi
from hvdbind.xla.messages import instruction

_message = ordered_primitive("hvdbind_message")


def describe(like: Any) -> Spec:
    if isinstance(like, jax.ShapeDtypeStruct):
        return Spec(jax.dtypes.canonicalize_dtype(like.dtype).name, like.shape, "cpu")
    return JAX.describe(as_array(like), False)


def apply(route: Route, tensor: Any) -> Tensor:
    """The `tensor` of a recv is its `like`, on which the result does not depend."""
    route, spec = route.checked(), describe(tensor)
    validation.check_dtypes([spec])
    operands = [] if route.kind == RECV else [as_array(tensor)]
    results = () if route.kind == SEND else (ShapedArray(spec.shape, jnp.dtype(spec.dtype)),)
    arrived = _message.bind(*operands, route=route, instruction=instruction(route), results=results)
    return arrived[0] if arrived else None


def _evaluate(*arrays: Tensor, route: Route, instruction: str, results: Any) -> list[Tensor]:
    """Under a bare `grad` or `vmap`."""
    return to_devices(ffi.run_on_arrays(instruction, arrays, results), arrays[: len(results)])


def _jvp(primals: Sequence[Tensor], tangents: Sequence[Any], route: Route, **_: Any) -> Any:
    if route.kind == SEND:
        NO_GRADIENT_OF_A_MESSAGE()
    result, tangent = apply(route, primals[0]), ad.instantiate_zeros(tangents[0])
    return [result], [apply(route.of_derivative(), tangent)]


def _transpose(cotangents: Sequence[Any], _: Any, route: Route, **__: Any) -> list[Tensor]:
    """Even if this rank has no use for its result, its peers await their share of the gradient."""
    return [apply(route.reversed(), ad.instantiate_zeros(cotangents[0]))]


def _batch(operands: Sequence[Tensor], axes: Sequence[int], route: Route, **_: Any) -> Any:
    """One message holds the whole batch, with the batch's axis first on every rank."""
    if route.kind == SEND:
        raise NotImplementedError(
            "A send cannot run under vmap, since the recv would not know of the batch. "
            "Use sendrecv, or send the whole batch from outside."
        )
    return [apply(route, jnp.moveaxis(operands[0], axes[0], 0))], [0]


_message.def_impl(_evaluate)
ad.primitive_jvps[_message] = _jvp
ad.primitive_transposes[_message] = _transpose
batching.primitive_batchers[_message] = _batch
