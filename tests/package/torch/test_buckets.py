"""The copies in which gradients travel."""

import gc

import psutil
import pytest
import torch
from torch import nn

from harness.inputs import total
from harness.torch_training import plain_sgd

pytestmark = [pytest.mark.usefixtures("overlap"), pytest.mark.min_ranks(2)]

MIB = 1 << 20


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("op", ["Average", "Sum"])
def test_ranks_may_differ_in_the_layout_of_a_gradient(hvd, dtype, op):
    """The core packs them on rank 0, and torch on the others."""
    weights = [torch.zeros(size, size, dtype=dtype) for size in (3, 200)]
    weights = [nn.Parameter(weight.t() if hvd.rank() else weight) for weight in weights]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, lr=0), op=getattr(hvd, op))
    for step in range(2):
        slopes = [(torch.arange(w.numel()) % 7 + step).view(w.shape).to(dtype) for w in weights]
        optimizer.zero_grad()
        sum((w * slope).sum() * (hvd.rank() + 1) for w, slope in zip(weights, slopes)).backward()
        optimizer.step()
        factor = total(hvd) / (hvd.size() if op == "Average" else 1)
        torch.testing.assert_close([w.grad for w in weights], [s * factor for s in slopes])


def test_a_small_gradient_that_is_part_of_a_large_one_is_summed_once(hvd):
    large, small = nn.Parameter(torch.zeros(100_000)), nn.Parameter(torch.zeros(5))
    optimizer = hvd.DistributedOptimizer(plain_sgd([large, small]), op=hvd.Sum, groups=2)
    large.grad = torch.full([100_000], hvd.rank() + 1.0)
    small.grad = large.grad[:5]
    optimizer.synchronize()
    assert large.grad.unique().tolist() == [total(hvd)]


def test_autograd_hears_that_a_gradient_was_overwritten(hvd):
    weight, factor = nn.Parameter(torch.zeros(3)), torch.ones(3, requires_grad=True)
    optimizer = hvd.DistributedOptimizer(plain_sgd([weight]))
    (weight * hvd.rank()).sum().backward()
    penalty = (weight.grad * factor).sum()
    optimizer.synchronize()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        penalty.backward()


@pytest.mark.native
def test_a_step_takes_at_most_one_more_copy_of_the_gradients(hvd):
    """Tensors of this size come from the kernel and go back to it, so the process's size tells."""

    def peak_mib(wrap):
        gc.collect()
        before, sizes = psutil.Process().memory_info().rss, []
        weights = [nn.Parameter(torch.zeros(10 * MIB)) for _ in range(2)]
        optimizer = wrap(plain_sgd(weights))
        optimizer.register_step_pre_hook(lambda *_: sizes.append(psutil.Process().memory_info()))
        for _ in range(2):
            optimizer.zero_grad()
            sum(weight.sum() * hvd.rank() for weight in weights).backward()
            optimizer.step()
        return (max(size.rss for size in sizes) - before) / MIB

    alone = peak_mib(lambda optimizer: optimizer)
    assert alone >= 150 and peak_mib(hvd.DistributedOptimizer) - alone <= 80 + 15
