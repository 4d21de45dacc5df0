"""Gradients that are not finite, on a card."""

import math

import pytest
import torch

from harness.replicas import all_logged, blame, checking_finite

pytestmark = [pytest.mark.native, pytest.mark.min_ranks(2)]


def train(hvd, fw, steps):
    """The last rank has a NaN in the second step, which all have from then on."""
    weight = torch.nn.Parameter(torch.ones(3).to(fw.device))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 0.25), [("w", weight)])
    for step in range(steps):
        optimizer.zero_grad()
        factor = math.nan if (step, hvd.rank()) == (1, hvd.size() - 1) else 1.0
        (factor * weight**2).sum().backward()
        optimizer.step()
    return weight.detach().cpu()


def test_a_warning_comes_in_its_own_step_and_blames_the_first_rank(hvd, fw):
    with checking_finite("warn") as messages:
        train(hvd, fw, 2)
    (message,) = all_logged(hvd, messages)
    assert f"{blame(hvd, 'w')}. It spreads" in message


def test_skip_waits_for_the_card(hvd, fw):
    with checking_finite("skip"):
        assert train(hvd, fw, 3).tolist() == [0.25] * 3
