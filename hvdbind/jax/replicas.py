"""The replica check in eager and in jitted steps. Its rules are in training/replicas.py."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp

from hvdbind.common.compression import NoneCompressor
from hvdbind.common.process_sets import ProcessSet, restore_set, store_set
from hvdbind.contract.framework import Tensor
from hvdbind.contract.ops import Sum
from hvdbind.jax import host_calls
from hvdbind.jax.adapter import JAX
from hvdbind.training.replica_steps import StepCheck
from hvdbind.training.replicas import Replica, checksum
from hvdbind.training.rules import GradientRule
from hvdbind.xla import ffi
from hvdbind.xla.buffers import Buffer

_numbers = itertools.count()


class Checker:
    """Its state stays in Python, so an optimizer's own gains nothing to save."""

    def __init__(self, process_set: ProcessSet) -> None:
        self.delay = 0  # in steps
        self._process_set = process_set
        self._number = next(_numbers)

    def check(self, names: Sequence[str], values: Sequence[Tensor], rate: Tensor = ()) -> None:
        """Collective. It reads the values only in the steps in which a comparison is due."""
        instruction = _check(self._number, store_set(self._process_set), self.delay, names)
        host_calls.call(instruction, [jnp.ravel(jnp.asarray(rate, float)), *values])


@ffi.register("jax.check")
def _check(number: int, ranks: list[int] | None, delay: int, names: list[str]) -> ffi.Handler:
    """Each distinct instruction has a handler of its own, and so a check."""
    rule = GradientRule(Sum, 1, restore_set(ranks), NoneCompressor, False)
    check, add_up = StepCheck(rule.process_set, delay), partial(rule.add_up, JAX, None)

    def measure(rate: Buffer, *values: Buffer) -> Replica:
        return Replica(list(map(checksum, names, map(Buffer.view, values))), rate.view().tolist())

    def run(operands: list[Buffer], results: list[Buffer]) -> None:
        check.conclude(add_up(check.contribute(partial(measure, *operands))), add_up)

    return run
