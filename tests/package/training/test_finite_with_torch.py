"""Gradients that are not finite, with torch's optimizer."""

import math
import re
from contextlib import nullcontext

import pytest
import torch

from harness.replicas import all_logged, blame, checking_finite

SCALER = getattr(torch.amp, "GradScaler", None)


class Training:
    """The gradient of `b` is this rank's `value`, or else its rank plus 1."""

    def __init__(self, hvd, make=torch.optim.SGD, **options):
        self.hvd = hvd
        self.weights = {name: torch.nn.Parameter(torch.zeros(3)) for name in "ab"}
        inner = make(self.weights.values(), lr=1.0)
        self.optimizer = hvd.DistributedOptimizer(inner, self.weights.items(), **options)

    def loss(self, value=None):
        is_odd = value is not None and self.hvd.rank() == self.hvd.size() - 1
        own = self.hvd.rank() + 1.0
        self.optimizer.zero_grad()
        return (self.weights["a"] * own + self.weights["b"] * (value if is_odd else own)).sum()

    def step(self, value=None, with_closure=False):
        def closure():
            (loss := self.loss(value)).backward()
            return loss

        return self.optimizer.step(closure) if with_closure else (closure(), self.optimizer.step())

    def assert_steps(self, count):
        expected = torch.full((3,), -count * (self.hvd.size() + 1) / 2)
        for weight in self.weights.values():
            torch.testing.assert_close(weight.detach(), expected)


@pytest.mark.min_ranks(2)
@pytest.mark.usefixtures("overlap")
def test_by_default_one_warning_names_the_rank_that_had_it_first(hvd):
    with checking_finite("") as messages:
        training = Training(hvd)
        training.step()
        assert not messages
        training.step(math.nan)
        assert len(all_logged(hvd, messages)) == 1
        training.optimizer.zero_grad()
        (training.weights["b"] ** 2).sum().backward()  # now on all ranks
        training.optimizer.step()
    (message,) = all_logged(hvd, messages)
    assert f"{blame(hvd, 'b')}. It spreads" in message


@pytest.mark.parametrize("with_closure", [False, True])
@pytest.mark.usefixtures("overlap")
def test_error_raises_on_every_rank_before_a_weight_moves(hvd, with_closure):
    with checking_finite("error"):
        training = Training(hvd)
        training.step()
        with pytest.raises(FloatingPointError, match=re.escape(blame(hvd, "b"))):
            training.step(-math.inf, with_closure)
        training.step()
    training.assert_steps(2)


@pytest.mark.parametrize("case", ["plain", "closure", "fp16", "clipped", "passes"])
def test_skip_leaves_the_step_out_on_all_ranks_and_counts_it(hvd, case):
    options = {
        "fp16": {"compression": hvd.Compression.fp16},
        "clipped": {"clip_norm": 1e9},
        "passes": {"backward_passes_per_step": 2},  # of which only one comes
    }.get(case, {})
    before, bad = hvd.skipped_steps(), 1e5 if case == "fp16" else math.nan
    with checking_finite("skip"):
        training = Training(hvd, **options)
        for value in (None, bad, None, bad, bad):
            training.step(value, with_closure=case == "closure")
    training.assert_steps(2)
    assert hvd.skipped_steps() == before + 3


@pytest.mark.min_ranks(2)
@pytest.mark.native
def test_skip_with_adasum_and_with_a_joined_rank(hvd):
    with checking_finite("skip"):
        training = Training(hvd, op=hvd.Adasum)
        training.step(math.nan)
        training.assert_steps(0)
        training = Training(hvd)
        if hvd.rank():
            training.step(math.nan)
        hvd.join()
    training.assert_steps(0)


def test_a_line_search_cannot_be_skipped_half_way(hvd):
    with checking_finite("skip"):
        training, values = Training(hvd, torch.optim.LBFGS), iter([None, math.nan])

        def closure():
            (loss := training.loss(next(values))).backward()
            return loss

        with pytest.raises(FloatingPointError, match="cannot be skipped"):
            training.optimizer.step(closure)


@pytest.mark.skipif(not SCALER, reason="this torch has no GradScaler for the CPU")
@pytest.mark.parametrize("recipe", ["plain", "Horovod's", "fused"])
@pytest.mark.parametrize("mode", ["error", "skip"])
def test_a_loss_scalers_overflow_is_no_news(hvd, recipe, mode):
    def make(*arguments, **options):
        return torch.optim.SGD(*arguments, **options, fused=recipe == "fused")

    before = hvd.skipped_steps()
    with checking_finite(mode) as messages:
        training, scaler = Training(hvd, make), SCALER("cpu", init_scale=4.0)
        for value in (math.inf, None):
            scaler.scale(training.loss(value)).backward()
            if recipe == "Horovod's":
                training.optimizer.synchronize()
                scaler.unscale_(training.optimizer)
            with training.optimizer.skip_synchronize() if recipe == "Horovod's" else nullcontext():
                scaler.step(training.optimizer)
            scaler.update()
    training.assert_steps(1)
    assert (messages, scaler.get_scale(), hvd.skipped_steps()) == ([], 2.0, before)


def test_off_and_gradients_that_the_program_mends_say_nothing(hvd):
    with checking_finite("off") as messages:
        Training(hvd).step(math.nan)
    with checking_finite("error"):
        training = Training(hvd)
        training.loss(math.nan).backward()
        training.optimizer.synchronize()
        training.weights["b"].grad.nan_to_num_(7.0)
        with training.optimizer.skip_synchronize():
            training.optimizer.step()
    assert not messages and training.weights["b"].tolist() == [-7.0] * 3
