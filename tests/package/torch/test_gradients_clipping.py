"""`clip_norm`, against one process that clips the gradient of the combined batch by hand."""

import copy
import functools
import math
import pickle

import pytest
import torch
from torch import nn

from harness.scalers import needs_a_scaler
from harness.torch_training import (
    assert_same_weights,
    loss_on,
    make_model,
    momentum_sgd,
    plain_sgd,
    twins,
)


def backward(model, optimizer, ranks, step, factor=1):
    optimizer.zero_grad()
    loss = loss_on(model, ranks, step) * factor
    loss.backward()
    return loss


def step_by_hand(model, optimizer, ranks, step, limit, factor=1):
    backward(model, optimizer, ranks, step, factor)
    norm = nn.utils.clip_grad_norm_(model.parameters(), limit)
    optimizer.step()
    return norm


@pytest.mark.usefixtures("overlap")
@pytest.mark.parametrize("limit", [0.05, 100, math.inf])
@pytest.mark.parametrize("way", ["plain", "closure", "synchronized", "pickled"])
def test_the_reduced_gradients_are_clipped_and_their_norm_is_kept(hvd, limit, way):
    ours, reference = twins(hvd, op=hvd.Sum, clip_norm=limit)
    if way == "pickled":
        ours = pickle.loads(pickle.dumps(ours))
    optimizer = ours[1]
    assert optimizer.grad_norm is None
    for step in range(3):
        if way == "closure":
            optimizer.step(functools.partial(backward, *ours, step))
        elif way == "synchronized":
            backward(*ours, step)
            optimizer.synchronize()
            with optimizer.skip_synchronize():
                optimizer.step()
        else:
            backward(*ours, step)
            optimizer.step()
        norm = step_by_hand(*reference, step, limit, factor=hvd.size())
        torch.testing.assert_close(optimizer.grad_norm, norm)
        assert norm > 0.05
    assert_same_weights(ours, reference)


@needs_a_scaler
@pytest.mark.parametrize("fused", [False, True])
def test_it_clips_after_unscaling_and_a_skipped_step_has_no_finite_norm(hvd, fused):
    make_optimizer = functools.partial(torch.optim.SGD, lr=0.1, fused=fused)
    ours, reference = twins(hvd, make_optimizer, lambda: make_model().float(), clip_norm=0.05)
    (model, optimizer, ranks), scaler = ours, torch.amp.GradScaler("cpu", init_scale=1024)
    for step in range(3):
        optimizer.zero_grad()
        factor = math.inf if step == 1 and hvd.rank() == 0 else 1
        scaler.scale(loss_on(model, ranks, step) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        if step == 1:
            assert not optimizer.grad_norm.isfinite()
        else:
            torch.testing.assert_close(optimizer.grad_norm, step_by_hand(*reference, step, 0.05))
    assert_same_weights(ours, reference, 1e-6)


@pytest.mark.native  # Horovod sums halves as halves
def test_sparse_rows_that_repeat_and_halves_that_would_overflow(hvd):
    table = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    half, unused = (nn.Parameter(torch.zeros(4, dtype=torch.float16)) for _ in range(2))
    optimizer = plain_sgd([table.weight, half, unused])
    optimizer = hvd.DistributedOptimizer(optimizer, clip_norm=5000)
    spread = 64 * (2 * hvd.rank() + 1 - hvd.size())  # whose average is 0
    rows = table(torch.tensor([1, 1])).sum() * (30_000 + spread)
    (rows + half.float().sum() * (40_000 + spread)).backward()
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(100_000)
    assert table.weight.flatten().tolist() == pytest.approx([0, -300, 0])
    assert half.tolist() == pytest.approx([-200] * 4, rel=2e-3)


@pytest.mark.parametrize("has_masters", [False, True])
def test_a_wrapper_clips_once_whenever_it_has_the_gradients(hvd, has_masters):
    class Wrapper:
        def __init__(self, weights):
            self.pairs = [(w, copy.deepcopy(w) if has_masters else w) for w in weights]
            self.inner = momentum_sgd([master for _, master in self.pairs])
            self.param_groups = self.inner.param_groups

        def zero_grad(self):
            self.inner.zero_grad()

        def step(self):
            for weight, master in self.pairs if has_masters else ():
                master.grad, weight.grad = weight.grad, None
            self.inner.step()
            for weight, master in self.pairs:
                weight.data.copy_(master.data)

    model, reference = make_model(), twins(hvd)[1]
    optimizer = hvd.DistributedOptimizer(Wrapper(model.parameters()), clip_norm=0.05)
    for step in range(3):
        backward(model, optimizer, [hvd.rank()], step)
        optimizer.step()
        torch.testing.assert_close(optimizer.grad_norm, step_by_hand(*reference, step, 0.05))
    assert_same_weights([model], reference)


def test_an_optimizer_keeps_a_grad_norm_of_its_own(hvd):
    (model, optimizer, ranks), _ = twins(hvd)
    optimizer.grad_norm = "its own"
    optimizer.step(functools.partial(backward, model, optimizer, ranks, 0))
    assert optimizer.grad_norm == "its own"


def test_what_cannot_be_clipped(hvd):
    for limit in (0, -1.0, math.nan, "1", True):
        with pytest.raises(ValueError, match="clip_norm must be a number above 0"):
            twins(hvd, clip_norm=limit)
    with pytest.raises(ValueError, match="no reduced gradients"):
        twins(hvd, op=hvd.Adasum, clip_norm=1)
