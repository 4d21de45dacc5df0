"""JAX's arrays as the engine needs them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import zip_longest
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from hvdbind.common.host_arrays import Array, HostArrays
from hvdbind.contract.framework import Spec, Tensor


@cache
def _dtype_name(dtype: Any) -> str:
    return str(dtype.name)


class _TooWide:
    """Stands for integers that JAX would change, so that the op is refused on every rank."""


class Jax(HostArrays):
    name = "jax"

    def describe(self, tensor: Tensor, in_place: bool) -> Spec:
        """The device is always the CPU, through which other devices' arrays pass."""
        if isinstance(tensor, _TooWide):
            raise ValueError(
                "JAX would cut these integers to 32 bits, which cannot hold them. "
                "Turn on jax_enable_x64, or use the collectives for objects."
            )
        if not isinstance(tensor, (jax.Array, np.ndarray)):
            raise TypeError(
                f"Expected a JAX array, not {type(tensor).__name__}. "
                "Convert it with jnp.asarray, or use the collectives for objects."
            )
        return Spec(_dtype_name(tensor.dtype), tensor.shape, "cpu")


JAX = Jax()


def as_array(value: Any) -> Any:
    """Leaves what is no number to the collective, whose objection its peers hear of."""
    if isinstance(value, jax.Ref):
        return value[...]
    is_numeric = isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind not in "OSU"
    if not (is_numeric or isinstance(value, (int, float))):
        return value
    return _TooWide() if _would_wrap(np.asarray(value)) else jax.numpy.asarray(value)


def _would_wrap(values: Array) -> bool:
    if values.dtype.name not in ("int64", "uint64"):
        return False
    return not np.array_equal(values, values.astype(jax.dtypes.canonicalize_dtype(values.dtype)))


def to_devices(results: Sequence[Array], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Each result gets the sharding of its input, if that was put somewhere."""
    pairs = zip_longest(results, inputs)
    return [put(result, sharding_of(like)) for result, like in pairs]


def sharding_of(value: Any) -> Any:
    """None for what JAX is free to move."""
    is_concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return value.sharding if is_concrete and value.committed else None


def put(array: Any, sharding: Any) -> Tensor:
    """An array whose rows no longer divide among the devices is put whole on each of them."""
    if isinstance(sharding, NamedSharding):
        try:
            sharding.shard_shape(array.shape)
        except ValueError:
            sharding = sharding.update(spec=PartitionSpec(None, *sharding.spec[1:]))
    return jax.device_put(array, sharding)
