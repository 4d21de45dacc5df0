"""`backward_passes_per_step` for Keras, whose training step carries no state but its own."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.interpreters import batching

from hvdbind.common import job
from hvdbind.common.recovery import accumulators
from hvdbind.contract.framework import Tensor
from hvdbind.jax.internals import ordered_primitive
from hvdbind.xla import ffi
from hvdbind.xla.ffi import Buffer

_numbers = itertools.count()
_by_number: weakref.WeakValueDictionary[int, HostSums] = weakref.WeakValueDictionary()


class HostSums:
    """Sums of gradients that stay in Python between the calls of a jitted step."""

    def __init__(self, passes: int, average: bool) -> None:
        self._passes = passes
        self._divisor = passes if average else 1
        self._number = next(_numbers)
        self.abandon_round()
        _by_number[self._number] = self
        accumulators.add(self)

    def abandon_round(self) -> None:
        self._sums: list[Any] = []
        self._passes_seen = 0

    def add(self, grads: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        """Returns the sums, and whether this pass completes them. Until then they are undefined."""
        results = [ShapedArray((), np.bool_), *map(jax.typeof, grads)]
        due, *sums = call(_add(self._number), grads, results)
        return [total / self._divisor for total in sums], due

    def run(self, operands: list[Buffer], results: list[Buffer]) -> None:
        grads, (due, *sums) = list(map(Buffer.view, operands)), map(Buffer.view, results)
        self._sums = list(map(np.add, self._sums or itertools.repeat(0), grads))
        self._passes_seen += 1
        due[...] = self._passes_seen == self._passes
        if due:
            for result, total in zip(sums, self._sums):
                result[...] = total
            self.abandon_round()


@ffi.register("jax.add")
def _add(number: int) -> ffi.Handler:
    return lambda operands, results: _by_number[number].run(operands, results)


# Our Python functions as steps of a program, eager or traced, in order with its collectives.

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
    raise NotImplementedError("This optimizer keeps state on the host, and cannot be vmapped.")


_call.def_impl(_evaluate)
batching.primitive_batchers[_call] = _batch
