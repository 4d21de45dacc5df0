"""The ways to train a torch model on several ranks."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
from timing import (
    ALONE,
    BF16,
    DDP,
    DDP_POWERSGD,
    DDP_ZERO,
    DILOCO,
    LOCAL_SGD,
    PERIOD,
    POWERSGD,
    SHARDED,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

POWERSGD_RANK = 4


def distribute(
    method: str, hvd: ModuleType, model: nn.Module, kind: type[Optimizer], lr: float
) -> tuple[nn.Module, Optimizer]:
    if method == DDP_ZERO:
        from torch.distributed.optim import ZeroRedundancyOptimizer  # which is slow to import

        # With these views, each rank sends its new weights in one broadcast.
        zero = ZeroRedundancyOptimizer(
            model.parameters(), kind, parameters_as_bucket_view=True, lr=lr
        )
        return DistributedDataParallel(model), zero
    optimizer = kind(model.parameters(), lr=lr)
    if method == ALONE:
        return model, optimizer
    if method == DDP:
        return DistributedDataParallel(model), optimizer
    if method == DDP_POWERSGD:
        return ddp_with_powersgd(model), optimizer
    named = model.named_parameters()
    return model, hvd.DistributedOptimizer(optimizer, named, **arguments(method, hvd))


def arguments(method: str, hvd: ModuleType) -> dict[str, Any]:
    if method == BF16:
        return {"compression": hvd.Compression.bf16}
    if method == POWERSGD:
        return {"compression": hvd.Compression.powersgd(rank=POWERSGD_RANK)}
    return {
        LOCAL_SGD: {"sync_hosts_every": PERIOD},
        DILOCO: {"sync_hosts_every": PERIOD, "outer_lr": 0.7, "outer_momentum": 0.9},
        SHARDED: {"shard_state": True},
    }.get(method, {})


def ddp_with_powersgd(model: nn.Module) -> nn.Module:
    from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import (
        PowerSGDState,
        powerSGD_hook,
    )

    # One bucket: the hook waits within Gloo's callbacks, where a second bucket can block it.
    ddp = DistributedDataParallel(model, bucket_cap_mb=1024)
    state = PowerSGDState(
        process_group=None,
        matrix_approximation_rank=POWERSGD_RANK,
        start_powerSGD_iter=2,  # the earliest that it allows with the next two
        use_error_feedback=True,
        warm_start=True,
        batch_tensors_with_same_shape=True,
    )
    ddp.register_comm_hook(state, powerSGD_hook)
    return ddp


def weights(model: nn.Module) -> torch.Tensor:
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def ranks_agree(hvd: ModuleType, model: nn.Module) -> bool:
    return len(set(hvd.allgather_object(weights(model).double().sum().item()))) == 1


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return ((found - expected).norm() / expected.norm()).item()
