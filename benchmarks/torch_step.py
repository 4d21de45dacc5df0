"""One rank of a torch training benchmark: torch_step.py MODEL PEER..."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Callable

import torch
from methods import distribute
from peers import start_torch_distributed
from timing import DDP, Work, compare_steps, start_hvd
from torch import nn


class Residual(nn.Linear):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.add(inputs, super().forward(inputs), alpha=0.01)


def transformer(width: int = 256) -> nn.Module:
    sizes = width, width // 64, 4 * width
    layers = (nn.TransformerEncoderLayer(*sizes, dropout=0.0, batch_first=True) for _ in range(6))
    return nn.Sequential(*layers)


def tiny() -> nn.Module:
    return nn.Sequential(*(Residual(8, 8, bias=False) for _ in range(160)))


def dense() -> nn.Module:
    """The model of tensorflow_step.py."""
    return nn.Sequential(*(part for _ in range(24) for part in (nn.Linear(384, 384), nn.Tanh())))


# Each with a rank's batch.
MODELS = {
    "transformer": (transformer, (2, 32, 256)),
    "tiny": (tiny, (4, 8)),
    "compiled": (dense, (64, 384)),
}


def training(
    peer: str, hvd: ModuleType, make: Callable[[], nn.Module], batch: tuple[int, ...],
    device: torch.device | str = "cpu",
) -> tuple[Work, Work]:  # fmt: skip
    torch.manual_seed(0)
    model, optimizer = distribute(peer, hvd, make().to(device), torch.optim.SGD, lr=0.01)
    step = stepping(model, optimizer, batch, hvd.rank(), device)
    return step, lambda: sum(p.double().sum().item() for p in model.parameters())


def examples(batch: tuple[int, ...], rank: int) -> torch.Tensor:
    """A rank's inputs and targets, stacked."""
    return torch.randn(2, *batch, generator=torch.Generator().manual_seed(rank + 1))


def stepping(
    model: nn.Module, optimizer: torch.optim.Optimizer, batch: tuple[int, ...], rank: int,
    device: torch.device | str = "cpu",
) -> Work:  # fmt: skip
    inputs, targets = examples(batch, rank).to(device)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()

    return step


def build(peer: str, hvd: ModuleType) -> tuple[Work, Work]:
    if peer == DDP:
        start_torch_distributed("gloo")
    step, checksum = training(peer, hvd, *MODELS[sys.argv[1]])
    return torch.compile(step) if sys.argv[1] == "compiled" else step, checksum


if __name__ == "__main__":
    compare_steps(start_hvd(sys.argv[2], "torch"), sys.argv[2:], build)
