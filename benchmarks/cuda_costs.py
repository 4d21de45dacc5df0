"""Counts what a steady step adds to plain torch's, over NCCL. `make gpu` runs it on two ranks.

Only the simulated GPU counts kernels, waits and passes over the gradients' memory.
"""

from __future__ import annotations

from collections import Counter

import torch

import hvdbind.torch as hvd
from harness import cards

MIB = 1 << 20
MODELS = {"4 tiny": [8] * 4, "40 tiny": [8] * 40, "28 of 1 MiB": [MIB // 4] * 28}
WARM_UP_STEPS = 7  # the last of them checks the replicas, which the next few do not


def step_costs(device: torch.device, lengths: list[int], distributed: bool) -> Counter[str]:
    model = torch.nn.ParameterList(torch.ones(length, device=device) for length in lengths)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if distributed:
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    for _ in range(WARM_UP_STEPS + 1):
        before = cards.spent()
        optimizer.zero_grad()
        sum(parameter.square().sum() for parameter in model).backward()
        optimizer.step()
    return cards.spent() - before


if __name__ == "__main__":
    hvd.init()
    card = cards.take_card(hvd.rank(), hvd.size())
    for title, lengths in MODELS.items():
        extra = step_costs(card, lengths, True) - step_costs(card, lengths, False)
        passes = extra.pop("bytes", 0) / (4 * sum(lengths))
        costs = [f"{count} {what}" for what, count in extra.items()]
        if passes and 4 * min(lengths) >= MIB:  # or it would count padding
            costs.append(f"{passes:.1f} passes over the gradients")
        if hvd.rank() == 0:
            print(f"- {title} parameters:", ", ".join(costs))
