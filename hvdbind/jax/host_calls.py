"""Our Python functions as steps of a program, eager or traced, in order with its collectives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.interpreters import batching

from hvdbind.common import job
from hvdbind.contract.framework import Tensor
from hvdbind.jax.internals import ordered_primitive
from hvdbind.xla import ffi

_call = ordered_primitive("hvdbind_call")


def call(
    instruction: str, arrays: Sequence[Tensor], results: Sequence[ShapedArray]
) -> list[Tensor]:
    """It has no derivative."""
    constants = jax.lax.stop_gradient(list(arrays))
    return list(_call.bind(*constants, instruction=instruction, results=tuple(results)))


def _evaluate(*arrays: Tensor, instruction: str, results: Sequence[ShapedArray]) -> list[Tensor]:
    job.in_order()
    return list(map(jax.device_put, ffi.run_on_arrays(instruction, arrays, results)))


def _batch(arrays: Sequence[Tensor], axes: Any, instruction: str, results: Any) -> Any:
    raise NotImplementedError("This optimizer keeps sums on the host, and cannot be vmapped.")


_call.def_impl(_evaluate)
batching.primitive_batchers[_call] = _batch
