"""One rank of a training benchmark on a card, over NCCL: cuda_step.py MODEL PEER..."""

from __future__ import annotations

import sys
from types import ModuleType

import torch
from collectives import resnet50_shapes
from peers import start_torch_distributed
from timing import Work, compare_steps, start_hvd
from torch import nn
from torch_step import training, transformer

import hvdbind.torch.distributed  # noqa: F401
from harness.cards import REHEARSING, take_card

WIDTH, BATCH = (64, (2, 8)) if REHEARSING else (512, (16, 128))
BACKENDS = {"DDP": "gloo" if REHEARSING else "nccl", "DDP on hvdbind": "hvdbind"}
PARAMETERS = 20 if REHEARSING else None  # of ResNet-50's


class Gradients(nn.Module):
    """It has ResNet-50's parameters, and does little more than give each a gradient."""

    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.ParameterList(map(torch.zeros, resnet50_shapes()[:PARAMETERS]))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs + 1e-6 * torch.stack([weight.sum() for weight in self.weights]).sum()


MODELS = {"resnet50": Gradients, "transformer": lambda: transformer(WIDTH)}


def build(peer: str, hvd: ModuleType) -> tuple[Work, Work]:
    device = take_card(hvd.rank(), hvd.size())
    if backend := BACKENDS.get(peer):
        start_torch_distributed(backend)
        peer, device = "DDP", "cpu" if REHEARSING else device  # its C++ cannot use the simulation
    step, checksum = training(peer, hvd, MODELS[sys.argv[1]], (*BATCH, WIDTH), device)
    return lambda: (step(), torch.cuda.synchronize()), checksum


if __name__ == "__main__":
    compare_steps(start_hvd(sys.argv[2], "torch"), sys.argv[2:], build, 1 if REHEARSING else 6)
