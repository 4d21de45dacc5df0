"""send, recv, reduce, gather and scatter on JAX's arrays, eagerly and under `grad`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from hvdbind.common.directed import NO_GRADIENT_OF_A_MESSAGE, Backward, DirectedOps
from hvdbind.contract.framework import Tensor
from hvdbind.jax.adapter import JAX, as_array, to_devices
from hvdbind.jax.internals import is_tracing
from hvdbind.jax.primitive import Calculus


class _JaxOps(DirectedOps[Tensor]):
    def _take(self, tensor: Any) -> Any:
        """Under `jit` even a sum of constants is abstract."""
        values = [as_array(tensor), jnp.add(0, 0) if is_tracing() else None]
        tracers = [value for value in values if isinstance(value, jax.core.Tracer)]
        if any(tracer.to_concrete_value() is None for tracer in tracers):
            raise RuntimeError(
                "send, recv, reduce, gather and scatter cannot run under jit or vmap. Call them "
                "outside, or use allreduce, allgather, broadcast or alltoall."
            )
        return tracers[0].to_concrete_value() if tracers else values[0]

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


ops = _JaxOps(JAX)
