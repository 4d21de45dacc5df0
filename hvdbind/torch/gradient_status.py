"""The small allreduce by which ranks agree on how to finish a round of gradients."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import chain, islice
from typing import NamedTuple

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from hvdbind.contract.errors import HorovodInternalError
from hvdbind.torch.adapter import TORCH
from hvdbind.torch.instances import instances
from hvdbind.training.rules import GradientRule

EDITED = (
    "Gradients were changed after backward() but before they were reduced. Call "
    "optimizer.synchronize() before clipping or unscale_(), then step() inside "
    "`with optimizer.skip_synchronize():`."
)
EDITED_EARLIER = f"{EDITED} The GPU found this in an earlier step, which may have lost the change."
IN_DDP = (
    "This model is in DistributedDataParallel (DDP), which reduces its gradients, and its "
    "optimizer is a hvd.DistributedOptimizer, which would reduce them again. Use only one of them: "
    "give DDP a plain optimizer, or train the model without DDP."
)


class GradientStatus(NamedTuple):
    """Counts of ranks. One that has joined adds to none of them."""

    present: int
    discarding: int
    ran_backward: int
    edited: int
    edited_earlier: int  # in a round that has ended, as a card tells late
    launched: list[int]  # for each bucket
    stale: list[int]  # for each bucket: its gradients have changed since it was launched
    dense: list[int]  # for each parameter
    sparse_dims: list[int]  # for each parameter, not a count: 0 unless some rank has it sparse
    replicas: list[int]  # the sums for the replica check

    def check(self, parameters: Collection[Tensor]) -> None:
        """Raises for a mistake of the program on any rank."""
        if 0 < self.discarding < self.present:
            raise HorovodInternalError(
                f"{self.discarding} of {self.present} ranks dropped unreduced gradients with "
                "zero_grad() while the others went on to reduce theirs. Every rank must make the "
                "same calls to backward(), zero_grad() and step()."
            )
        if self.edited or self.edited_earlier:
            if _are_in_ddp(parameters):
                raise HorovodInternalError(IN_DDP)
            raise HorovodInternalError(EDITED if self.edited else EDITED_EARLIER)


def _are_in_ddp(parameters: Collection[Tensor]) -> bool:
    """DDP writes its averages to the gradients as the backward pass ends, which is an edit."""
    modules = (vars(ddp).get("_modules", {}) for ddp in instances(DistributedDataParallel))
    return any(p in parameters for each in modules for m in each.values() for p in m.parameters())


def exchange_status(
    name: str,
    rule: GradientRule,
    discarding: bool,
    ran_backward: bool,
    edited: bool,
    edited_earlier: bool,
    launched: Sequence[bool],
    stale: Sequence[bool],
    grads: Sequence[Tensor | None],
    replica: Sequence[int],
) -> GradientStatus:
    dense = [grad is not None and not grad.is_sparse for grad in grads]
    dims = [grad.sparse_dim() if grad is not None and grad.is_sparse else 0 for grad in grads]
    own_flags = [1, discarding, ran_backward, edited, edited_earlier]
    parts = [own_flags, launched, stale, dense, dims, [*map(bool, dims)], replica]
    sums = iter(rule.add_up(TORCH, name, list(chain(*parts))))
    flags, *counts, dim_sums, sparse_counts, replicas = (list(islice(sums, len(p))) for p in parts)
    sparse_dims = [count and total // count for total, count in zip(dim_sums, sparse_counts)]
    return GradientStatus(*flags, *counts, sparse_dims, replicas)  # type: ignore[call-arg,arg-type]
