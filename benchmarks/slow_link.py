"""One rank of torch_step.py's transformer on a slow link: slow_link.py INTERFACE METHOD..."""

from __future__ import annotations

import sys

import torch
from link import traffic
from methods import distribute, ranks_agree, relative_error, weights
from peers import start_torch_distributed
from timing import DDP_POWERSGD, LOCAL_SGD, PERIOD, POWERSGD, median_seconds, report
from torch import nn
from torch_step import MODELS, examples, stepping

import hvdbind.torch as hvd

MAKE, BATCH = MODELS["transformer"]
RATE = 0.001
# The steps in a timing. Those of sync_hosts_every hold exactly one exchange.
STEPS = {LOCAL_SGD: PERIOD, POWERSGD: 8, DDP_POWERSGD: 8}
# PowerSGD lags by the error that it has yet to feed back.
TOLERANCES = {POWERSGD: 0.5, DDP_POWERSGD: 0.5}


class Training:
    def __init__(self, method: str) -> None:
        torch.manual_seed(0)
        self.model, optimizer = distribute(method, hvd, MAKE(), torch.optim.SGD, RATE)
        self.step = stepping(self.model, optimizer, BATCH, hvd.rank())
        self.steps_in_a_timing, self.steps_taken = STEPS.get(method, 1), 0

    def __call__(self) -> None:
        for _ in range(self.steps_in_a_timing):
            self.step()
        self.steps_taken += self.steps_in_a_timing


def check(trainings: dict[str, Training]) -> None:
    """Steps this small hardly change the gradient, so each is about one process's first step."""
    torch.manual_seed(0)
    model = MAKE()
    inputs, targets = torch.cat([examples(BATCH, rank) for rank in range(hvd.size())], dim=1)
    nn.functional.mse_loss(model(inputs), targets).backward()
    expected = -RATE * torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    for method, training in trainings.items():
        assert ranks_agree(hvd, training.model), f"the ranks differ under {method}"
        mean_step = (weights(training.model) - weights(model)) / training.steps_taken
        error = relative_error(mean_step, expected)
        assert error < TOLERANCES.get(method, 0.1), f"{method} is wrong by {error:.0%}"


def for_one_step(totals: dict[str, float]) -> dict[str, float]:
    return {method: total / STEPS.get(method, 1) for method, total in totals.items()}


def main(interface: str, methods: list[str]) -> None:
    trainings = {method: Training(method) for method in methods}
    seconds = median_seconds(trainings, 1)
    nbytes = {method: traffic(interface, work) for method, work in trainings.items()}
    check(trainings)
    report(hvd.rank(), {"step": for_one_step(seconds), "bytes": for_one_step(nbytes)})


if __name__ == "__main__":
    hvd.init()
    start_torch_distributed("gloo")
    main(sys.argv[1], sys.argv[2:])
