"""One rank of DDP and of FSDP2 on our backend and on Gloo, with torch_step.py's transformer."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from peers import start_torch_distributed
from timing import Work, median_seconds, report
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch_step import MODELS, stepping

import hvdbind.torch as hvd
import hvdbind.torch.distributed  # noqa: F401


def ddp(model: nn.Module, group: Any) -> nn.Module:
    return nn.parallel.DistributedDataParallel(model, process_group=group)


def fsdp2(model: nn.Module, group: Any) -> nn.Module:
    for module in [*model.children(), model]:
        fully_shard(module, mesh=DeviceMesh.from_group(group, "cpu"))
    return model


def measure(wrap: Work, groups: dict[str, Any]) -> dict[str, float]:
    (make, batch), models, steps = MODELS["transformer"], {}, {}
    for peer, group in groups.items():
        torch.manual_seed(0)
        model = models[peer] = wrap(make(), group)
        steps[peer] = stepping(model, torch.optim.SGD(model.parameters(), 0.01), batch, hvd.rank())
    seconds = median_seconds(steps, 6)
    weights = (
        [getattr(p, "to_local", p.detach)() for p in m.parameters()] for m in models.values()
    )
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-4)
    return seconds


if __name__ == "__main__":
    hvd.init()
    start_torch_distributed("gloo")
    groups = {"hvdbind": dist.new_group(backend="hvdbind"), "Gloo": dist.group.WORLD}
    report(hvd.rank(), {"DDP": measure(ddp, groups), "FSDP2": measure(fsdp2, groups)})
