"""One rank of the torch training benchmark: 6 transformer encoder layers, 2 x 32 tokens, SGD."""

from __future__ import annotations

import sys
from types import ModuleType

import torch
from peers import start_gloo
from timing import ALONE, Work, compare_steps, start_hvd
from torch import nn


def build(peer: str, hvd: ModuleType) -> tuple[Work, Work]:
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(6)]
    model = nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if peer == "DDP":
        start_gloo()
        model = nn.parallel.DistributedDataParallel(model)
    elif peer != ALONE:
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    torch.manual_seed(hvd.rank() + 1)
    inputs, targets = torch.randn(2, 2, 32, 256)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()

    return step, lambda: sum(p.double().sum().item() for p in model.parameters())


if __name__ == "__main__":
    compare_steps(start_hvd(sys.argv[1], "torch"), sys.argv[1:], build)
