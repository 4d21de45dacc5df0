"""The collectives on JAX's arrays. A blocking one also takes a pytree, whose leaves make one op.

In place means a `jax.Ref`. Handles are for eager code.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from hvdbind.common import collectives
from hvdbind.common.api import Collectives
from hvdbind.common.collectives import Call
from hvdbind.common.compression import compressed
from hvdbind.common.directed import Backward, DirectedOps
from hvdbind.common.handles import Collecting
from hvdbind.common.messages import NO_GRADIENT_OF_A_MESSAGE, Route
from hvdbind.contract.engine import Handle
from hvdbind.contract.framework import Spec, Tensor
from hvdbind.contract.ops import ALLTOALL, BARRIER
from hvdbind.jax import messages, primitive
from hvdbind.jax.adapter import JAX, as_array, to_devices
from hvdbind.jax.compression import Compression
from hvdbind.jax.internals import is_tracing
from hvdbind.jax.primitive import Calculus
from hvdbind.jax.trees import outline


def apply_to_leaves(
    call: Call, tree: Any, compression: Any = Compression.none, rider: primitive.Rider | None = None
) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    if not leaves:
        return tree
    is_single = isinstance(tree, list) and len(tree) == 1  # as an op that is not grouped passes it
    call = call._replace(structure=outline(tree[0] if is_single else tree))
    arrays = list(map(as_array, leaves))
    apply = partial(primitive.apply, call, rider=rider)
    return structure.unflatten(compressed(compression, apply, arrays))


class _JaxCollectives(Collectives[Any]):
    def _apply(self, call: Call, tensors: Sequence[Any]) -> list[Any]:
        if call.kind in (ALLTOALL, BARRIER):  # splits describe one array, and a barrier has none
            return primitive.apply(call, list(map(as_array, tensors)))
        return self._reduce(call, tensors, Compression.none)

    def _reduce(self, call: Call, tensors: Sequence[Any], compression: Any) -> list[Any]:
        return apply_to_leaves(call, tensors, compression)  # type: ignore[no-any-return]

    def _overwrite(self, call: Call, tensors: Sequence[Any]) -> list[Any]:
        return _assign(_references(tensors), self._apply(call, tensors))

    def _start(self, call: Call, tensors: Sequence[Any], in_place: bool = False) -> Handle:
        _refuse_tracing("A handle", "Call the blocking form.")
        references = _references(tensors) if in_place else ()
        arrays = list(map(as_array, tensors)) if isinstance(tensors, (list, tuple)) else tensors

        def collect(results: list[Tensor]) -> list[Tensor]:
            placed = to_devices(results, arrays)
            return _assign(references, placed) if in_place else placed

        return Collecting(collectives.start(JAX, call, arrays), collect)


def _references(values: Sequence[Any]) -> Sequence[Any]:
    if not all(isinstance(value, jax.Ref) for value in values):
        raise TypeError("An op in place takes a jax.Ref. For arrays, drop the trailing underscore.")
    return values


def _assign(references: Sequence[Any], results: Sequence[Tensor]) -> list[Any]:
    for reference, result in zip(references, results):
        reference[...] = result
    return list(references)


def _refuse_tracing(what: str, remedy: str) -> None:
    if is_tracing():
        raise RuntimeError(f"{what} is for eager code, not for jit, grad or vmap. {remedy}")


def join(device: int = -1) -> int:
    """Blocks until every rank has joined, and returns the last one. `device` has no effect."""
    _refuse_tracing("join()", "Call it after the training loop.")
    return collectives.join()


ops = _JaxCollectives(JAX)


# Messages, reduce, gather and scatter on JAX's arrays.


def _is_compiling() -> bool:
    """Under `jit` even a sum of constants is abstract."""
    return is_tracing() and isinstance(jnp.add(0, 0), jax.core.Tracer)


class _JaxOps(DirectedOps[Tensor]):
    _is_tracing = staticmethod(is_tracing)

    def _trace(self, route: Route, tensor: Any) -> Any:
        return messages.apply(route, tensor)

    def _refuse_unknown_shape(self) -> None:
        if _is_compiling():
            super()._refuse_unknown_shape()

    def _describe(self, like: Any) -> Spec:
        return messages.describe(like)

    def _take(self, tensor: Any) -> Any:
        """A bare `grad` knows its tracers' values."""
        array = as_array(tensor)
        is_traced = isinstance(array, jax.core.Tracer)
        value = array.to_concrete_value() if is_traced else array
        if (is_traced and value is None) or _is_compiling():
            raise RuntimeError(
                "reduce, gather, scatter and async messages cannot run under jit or vmap. Call "
                "them outside, or use a collective or a blocking send, recv or sendrecv."
            )
        return value

    def _give(self, result: Any, like: Any) -> Tensor:
        return to_devices([result], [like])[0]

    def _sending(self, tensor: Any) -> None:
        """The receiver's trace knows nothing of this one, so it could not object."""
        if isinstance(tensor, jax.core.Tracer):
            NO_GRADIENT_OF_A_MESSAGE()

    def _track(self, result: Tensor, tensor: Any, wanted: bool, backward: Backward) -> Tensor:
        if not isinstance(tensor, jax.core.Tracer):
            return result
        tracked = jax.custom_vjp(lambda _: result)
        tracked.defvjp(lambda _: (result, None), lambda _, grad: (backward(Calculus(), grad),))
        return tracked(tensor)


directed_ops = _JaxOps(JAX)
