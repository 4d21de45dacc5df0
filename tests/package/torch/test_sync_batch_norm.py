"""Normalising over all ranks, against one batch norm on the combined batch."""

import copy

import pytest
import torch
from torch import nn

from harness.inputs import process_sets
from harness.torch_training import assert_same_weights, make_model, train, twins


@pytest.mark.parametrize(
    "options", [{}, {"affine": False, "momentum": None}, {"track_running_stats": False}], ids=str
)
def test_sync_batch_norm_equals_one_batch_norm_over_uneven_batches(hvd, options):
    sizes = [3, 0, 1, 4][: hvd.size()]
    torch.manual_seed(0)
    inputs, weights = (torch.randn(sum(sizes), 2, 3, 2).double() * 3 + 10 for _ in range(2))
    own = inputs.split(sizes)[hvd.rank()].clone().requires_grad_()
    ours, plain = hvd.SyncBatchNorm(2, **options).double(), nn.BatchNorm2d(2, **options).double()
    output, expected = ours(own), plain(inputs.requires_grad_())
    (output * weights.split(sizes)[hvd.rank()]).sum().backward()
    (expected * weights).sum().backward()
    torch.testing.assert_close(output, expected.split(sizes)[hvd.rank()])
    torch.testing.assert_close(own.grad, inputs.grad.split(sizes)[hvd.rank()])
    for parameter, reference in zip(ours.parameters(), plain.parameters()):
        torch.testing.assert_close(hvd.allreduce(parameter.grad, op=hvd.Sum), reference.grad)
    assert_same_weights([ours], [plain])
    torch.testing.assert_close(ours.eval()(own), plain.eval()(inputs).split(sizes)[hvd.rank()])


def make_normalising(seed=0):
    model = make_model(seed)
    model.insert(1, nn.BatchNorm1d(8).double())
    return model.append(nn.BatchNorm1d(2, affine=False).double())


@pytest.mark.parametrize("whose", ["ours", "torch's"])
def test_a_converted_model_trains_as_one_process_does(hvd, whose):
    ours, reference = twins(hvd, make=make_normalising)
    (hvd if whose == "ours" else nn).SyncBatchNorm.convert_sync_batchnorm(ours[0])
    train(*ours)
    train(*reference)
    assert_same_weights(ours, reference)
    if hvd.rank() == 0:  # evaluation needs no other rank
        inputs = torch.ones(1, 4).double()
        torch.testing.assert_close(ours[0].eval()(inputs), reference[0].eval()(inputs))


@pytest.mark.min_ranks(3)
@pytest.mark.parametrize("whose", ["ours", "torch's"])
def test_a_converted_model_normalises_over_its_process_set(hvd, whose):
    with process_sets(hvd, [0, 2]) as (subset,):
        ours, reference = twins(hvd, make=lambda: make_normalising()[:-1], process_set=subset)
        if whose == "ours":
            hvd.SyncBatchNorm.convert_sync_batchnorm(ours[0], subset)
        else:
            nn.SyncBatchNorm.convert_sync_batchnorm(ours[0])
        ours = copy.deepcopy(ours)
        train(*ours)
        train(*reference[:2], subset.ranks if subset.included() else [hvd.rank()])
        with pytest.raises(ValueError, match="convert_sync_batchnorm"):
            nn.SyncBatchNorm(2, affine=False)(torch.ones(2, 2))
    assert_same_weights(ours, reference)


def test_a_batch_norm_that_computes_more_is_not_converted(hvd):
    class Activated(nn.BatchNorm1d):
        def forward(self, input):
            return super().forward(input).relu()

    with pytest.raises(TypeError, match="Activated"):
        hvd.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(Activated(2)))
