"""The replica check in eager and in jitted steps, where it rides in the op of the gradients."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp

from hvdbind.common.compression import NoneCompressor
from hvdbind.common.process_sets import restore_set, store_set
from hvdbind.contract.framework import Tensor
from hvdbind.jax.primitive import Rider
from hvdbind.training.reducer import Reducer
from hvdbind.training.replicas import Replica, checksum
from hvdbind.training.rules import GradientRule
from hvdbind.xla import ffi
from hvdbind.xla.buffers import OPERANDS, Buffer, Operand
from hvdbind.xla.collectives import deliver

_numbers = itertools.count()


class Checker:
    """Its state stays in Python, so an optimizer's own gains nothing to save."""

    def __init__(self, rule: GradientRule) -> None:
        self.delay = 0  # in steps
        self._rule = rule
        self._number = next(_numbers)

    def rider(self, names: Sequence[str], values: Sequence[Tensor], rate: Tensor = ()) -> Rider:
        """The op reads the values only in the steps in which a comparison is due."""
        rule = self._rule
        fields = self._number, store_set(rule.process_set), rule.op, rule.predivide, self.delay
        operands = jax.lax.stop_gradient([jnp.ravel(jnp.asarray(rate, float)), *values])
        return Rider(partial(_reduce_and_check, *fields, names), operands)


@ffi.register("jax.gradients")
def _reduce_and_check(
    number: int, ranks: list[int] | None, op: int, predivide: float, delay: int,
    names: list[str], structure: str,
) -> ffi.Handler:  # fmt: skip
    """Each distinct instruction has a handler of its own, and so a check."""
    rule = GradientRule(op, predivide, restore_set(ranks), NoneCompressor, False)
    reducer, call = Reducer(rule, OPERANDS, delay), rule.call(None)._replace(structure=structure)

    def run(operands: list[Buffer], results: list[Buffer]) -> None:
        def measure() -> Replica:
            rate, *values = map(Buffer.view, operands[len(results) :])
            return Replica(list(map(checksum, names, values)), rate.tolist())

        arrived = reducer.reduce(call, list(map(Operand, operands, results)), measure)
        deliver(call.kind, arrived, results)

    return run
