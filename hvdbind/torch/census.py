"""The small allreduce by which ranks agree on how to finish a round of gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from hvdbind.common.training import GradientRule
from hvdbind.torch.adapter import TORCH


class Census(NamedTuple):
    """Counts of ranks. One that has joined adds to none of them."""

    present: int
    discarding: int
    edited: int
    launched: list[int]  # for each bucket
    dense: list[int]  # for each parameter
    sparse_dims: list[int]  # for each parameter, not a count: 0 unless some rank has it sparse


def take_census(
    name: str,
    rule: GradientRule,
    discarding: bool,
    edited: bool,
    launched: Sequence[bool],
    grads: Sequence[Tensor | None],
) -> Census:
    dense = [grad is not None and not grad.is_sparse for grad in grads]
    dims = [grad.sparse_dim() if grad is not None and grad.is_sparse else 0 for grad in grads]
    own = [1, discarding, edited, *launched, *dense, *dims, *map(bool, dims)]
    present, discarders, editors, *rest = rule.add_up(TORCH, name, own)
    buckets, n = len(launched), len(grads)
    dense_counts, dim_sums, sparse_counts = (rest[buckets + i * n :][:n] for i in range(3))
    sparse_dims = [count and total // count for total, count in zip(dim_sums, sparse_counts)]
    return Census(present, discarders, editors, rest[:buckets], dense_counts, sparse_dims)
