"""The rule of PowerSGD (Vogels, Karimireddy and Jaggi, arXiv 1905.13727).

A gradient is read as a matrix M, to which each rank adds its error: what it has so far failed to
send. One step of power iteration then finds two thin matrices whose product is close to M's mean:

    P = mean(M Q), with its columns made orthonormal
    Q = mean(M' P)

The step takes P Q' for the gradient. A rank's new error is what its own M has outside P's span, and
the next step starts from this Q. All of that is linear in M, so the course of training depends only
on the mean of the ranks' errors.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from hvdbind.common.process_sets import host_process_set
from hvdbind.contract.ops import OP_NAMES, Average, Sum
from hvdbind.training.rules import GradientRule

LEAST_FACTOR_BYTES = 4  # of an element, since halves could not hold an error that builds up


@dataclass(frozen=True)
class PowerSGD:
    """A `compression` that sends each gradient as two matrices of `rank` columns."""

    rank: int

    def __post_init__(self) -> None:
        if type(self.rank) is not int or self.rank < 1:
            raise ValueError(
                f"PowerSGD's rank must be an integer of 1 or more, not {self.rank!r}. It is the "
                "number of columns that are sent for each gradient, and 4 is a good start."
            )

    def compress(self, tensor: Any) -> NoReturn:
        raise TypeError(
            "Compression.powersgd keeps state for each parameter, so only hvdbind.torch's "
            "DistributedOptimizer takes it. Use Compression.fp16 or Compression.bf16 here."
        )

    def check(self, rule: GradientRule) -> None:
        if rule.op not in (Average, Sum):
            raise ValueError(
                f"Compression.powersgd needs op=Average or op=Sum, not {OP_NAMES[rule.op]}, since "
                "it sums the parts of gradients. Use Compression.fp16 or Compression.bf16."
            )
        if rule.process_set is host_process_set:
            raise ValueError(
                "Compression.powersgd cannot be combined with sync_hosts_every, whose gradients "
                "never cross the link. Use Compression.bf16, which halves the hosts' exchanges."
            )

    def shrinks(self, shape: Sequence[int], element_bytes: int) -> bool:
        """Whether P and Q are smaller than such a gradient. Its first dimension gives the rows."""
        if len(shape) < 2:
            return False
        rows, columns = shape[0], math.prod(shape[1:])
        factors = (rows + columns) * self.rank * max(element_bytes, LEAST_FACTOR_BYTES)
        return factors < rows * columns * element_bytes
