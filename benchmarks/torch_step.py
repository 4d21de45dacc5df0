"""One rank of the torch training benchmark: 6 transformer encoder layers, 2 x 32 tokens, SGD."""

from __future__ import annotations

import sys

import torch
import torch.distributed as dist
from timing import median_seconds, report
from torch import nn
from torch_peers import start_gloo, start_hvd


def main(peer: str) -> None:
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(6)]
    model = nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if peer == "ddp":
        rank, _ = start_gloo()
        model = nn.parallel.DistributedDataParallel(model)
    else:
        hvd = start_hvd(peer)
        rank = hvd.rank()
        if peer != "no communication":
            optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    torch.manual_seed(rank + 1)
    inputs, targets = torch.randn(2, 2, 32, 256)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()

    seconds = median_seconds(step, 40)
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    roots = weights.clone()
    dist.broadcast(roots, 0) if peer == "ddp" else hvd.broadcast_(roots, 0)
    assert rank == 0 or torch.equal(weights, roots) == (peer != "no communication")
    report(rank, {"step": seconds})


if __name__ == "__main__":
    main(sys.argv[1])
