"""PowerSGD, against the paper's algorithm in NumPy with one error for all ranks."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from harness.local_steps import bytes_on_the_links
from harness.scalers import needs_a_scaler

RANK = 2
SHAPES = [(12, 7), (6, 2, 3, 3), (9, 9), (3, 4), (5,), ()]  # the first three shrink


def gradient(shape, rank, step):
    return np.random.default_rng([rank, step, *shape]).normal(size=shape)


def expected(steps, ranks, divisor=None):
    """The weights after SGD at a rate of 1. `ranks` gives those that have a gradient in a step."""
    weights = []
    for number, shape in enumerate(SHAPES):
        total = np.zeros(shape)
        matrix = total.reshape(shape[0], -1) if number < 3 else np.zeros((1, 1))
        is_wide = matrix.shape[0] < matrix.shape[1]
        error = np.zeros_like(matrix.T if is_wide else matrix)
        q = torch.randn(error.shape[1], RANK, generator=torch.Generator().manual_seed(0)).numpy()
        for step in steps:
            mean = sum(gradient(shape, r, step) for r in ranks(step)) / (
                divisor or len(ranks(step))
            )
            if number < 3:
                error += mean.reshape(matrix.shape).T if is_wide else mean.reshape(matrix.shape)
                first, second = (error @ q).T  # made orthonormal by Gram and Schmidt
                first = first / np.linalg.norm(first)
                second = second - first * (first @ second)
                p = np.stack([first, second / np.linalg.norm(second)], 1)
                q = error.T @ p
                error -= p @ q.T
                mean = (q @ p.T if is_wide else p @ q.T).reshape(shape)
            total -= mean
        weights.append(torch.from_numpy(total))
    return weights


def make(hvd, dtype=torch.float64, **options):
    weights = [torch.zeros(shape, dtype=dtype) for shape in SHAPES]
    weights[1] = weights[1].to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(list(map(nn.Parameter, weights)), 1)
    compression = hvd.Compression.powersgd(rank=RANK)
    return hvd.DistributedOptimizer(optimizer, compression=compression, **options)


def weights_of(optimizer):
    return optimizer.param_groups[0]["params"]


def loss_of(hvd, optimizer, step):
    grads = (torch.tensor(gradient(shape, hvd.rank(), step)) for shape in SHAPES)
    return sum((weight * grad).sum() for weight, grad in zip(weights_of(optimizer), grads))


def train(hvd, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(hvd, optimizer, step).backward()
        optimizer.step()


def check(hvd, optimizer, steps, ranks=None, divisor=None, tolerance=1e-9):
    wanted = expected(steps, ranks or (lambda _: range(hvd.size())), divisor)
    assert_close(weights_of(optimizer), wanted, atol=tolerance, rtol=0, check_dtype=False)


@pytest.mark.min_ranks(2)
@pytest.mark.usefixtures("overlap")
@pytest.mark.parametrize("options", [{"groups": 3}, {"gradient_predivide_factor": 2.0}, {"op": 1}])
def test_it_equals_the_paper_s_algorithm(hvd, options):
    optimizer, drawn = make(hvd, **options), torch.random.get_rng_state()
    train(hvd, optimizer, range(5))
    check(hvd, optimizer, range(5), divisor=int(options.get("op") == hvd.Sum))
    assert torch.equal(drawn, torch.random.get_rng_state())


@pytest.mark.min_ranks(2)
@pytest.mark.usefixtures("overlap")
@pytest.mark.parametrize("passes", [1, 2])
def test_gradients_that_are_dropped_or_that_a_rank_lacks_leave_no_trace(hvd, passes):
    optimizer = make(hvd, backward_passes_per_step=passes)
    for step in range(4):
        loss_of(hvd, optimizer, 99).backward()
        optimizer.zero_grad()
        for _ in range(passes) if step != 2 or hvd.rank() else ():
            (loss_of(hvd, optimizer, step) / passes).backward()
        optimizer.step()
        optimizer.zero_grad()
    check(hvd, optimizer, range(4), lambda step: range(step == 2, hvd.size()), hvd.size())


@pytest.mark.min_ranks(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_matrix_of_low_rank_comes_through_after_zeros_and_under_autocast(hvd, dtype):
    weight = nn.Parameter(torch.zeros(40, 30, dtype=dtype))
    optimizer = torch.optim.SGD([weight], 1)
    hvd.DistributedOptimizer(optimizer, compression=hvd.Compression.powersgd(RANK), op=hvd.Sum)
    grad = torch.zeros_like(weight)
    grad[20:, 10:] = 1  # away from the rows that stand in for the span of zeros
    with torch.autocast("cpu"):
        for factor in (0, 0, hvd.rank() + 1):
            optimizer.zero_grad()
            (weight * grad * factor).sum().backward()
            optimizer.step()
    assert_close(weight.detach(), -grad * sum(range(hvd.size() + 1)))


@pytest.mark.min_ranks(2)
@pytest.mark.parametrize("as_dense", [False, True])
def test_sparse_gradients_go_whole_unless_they_are_made_dense(hvd, as_dense):
    table = nn.Embedding(20, 9, sparse=True, _weight=torch.zeros(20, 9))
    options = {"compression": hvd.Compression.powersgd(1), "sparse_as_dense": as_dense}
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(table.parameters(), 1), **options)
    table(torch.tensor(hvd.rank()))[hvd.rank()].backward()
    optimizer.step()
    assert torch.linalg.matrix_rank(table.weight) == (1 if as_dense else hvd.size())
    assert table.weight.grad.is_sparse != as_dense


@needs_a_scaler
@pytest.mark.min_ranks(2)
@pytest.mark.parametrize("is_restarted", [False, True])
def test_the_errors_survive_an_overflow_and_follow_the_scale(hvd, is_restarted):
    optimizer = make(hvd, torch.float32)
    scaler = torch.amp.GradScaler("cpu", 1024, growth_interval=2)
    for step in range(8):
        if is_restarted and step in (2, 6):  # with a scaler that begins anew
            scaler = torch.amp.GradScaler("cpu", 4, growth_interval=2)
            optimizer = pickle.loads(pickle.dumps(optimizer))
        optimizer.zero_grad()
        # In a matrix, and then in a gradient that goes whole.
        overflowing = {3: 0, 4: -1}.get(step) if hvd.rank() == 0 else None
        overflow = 0 if overflowing is None else weights_of(optimizer)[overflowing].sum() * math.inf
        scaler.scale(loss_of(hvd, optimizer, step) + overflow).backward()
        scaler.step(optimizer)
        scaler.update()
    check(hvd, optimizer, [0, 1, 2, 5, 6, 7], tolerance=1e-3)


@pytest.mark.min_ranks(2)
@pytest.mark.parametrize("way", ["own state_dict", "consolidated", "commit"])
def test_its_state_is_kept(hvd, way):
    optimizer = make(hvd)
    train(hvd, optimizer, range(3))
    if way == "commit":
        state = hvd.elastic.TorchState(optimizer=optimizer)
        state.commit()
        train(hvd, optimizer, [9])
        state.restore()
        state.sync()
    else:
        if way == "consolidated":
            optimizer.consolidate_state_dict()
        old, saved, optimizer = optimizer, copy.deepcopy(optimizer.state_dict()), make(hvd)
        torch.optim.SGD(weights_of(old), 1).load_state_dict(saved)
        for new, weight in zip(weights_of(optimizer), weights_of(old)):
            new.detach().copy_(weight.detach())
        if way == "own state_dict" or hvd.rank() == 0:
            optimizer.load_state_dict(saved)
        if way == "consolidated":
            hvd.broadcast_optimizer_state(optimizer, 0)
    train(hvd, optimizer, range(3, 6))
    check(hvd, optimizer, range(6))


@pytest.mark.min_ranks(2)
def test_the_others_go_on_while_a_rank_has_joined(hvd):
    optimizer = make(hvd)
    if hvd.rank():
        train(hvd, optimizer, range(2))
        optimizer.consolidate_state_dict()
        train(hvd, optimizer, range(2, 4))
        check(hvd, optimizer, range(4), lambda _: range(1, hvd.size()), hvd.size())
    hvd.join()


@pytest.mark.native
@pytest.mark.min_ranks(3)
def test_in_a_process_set(hvd):
    pair = hvd.add_process_set([0, 2])
    optimizer = make(hvd, process_set=pair)
    train(hvd, optimizer, range(3))
    optimizer.consolidate_state_dict()
    if pair.included():
        check(hvd, optimizer, range(3), lambda _: [0, 2])
    hvd.remove_process_set(pair)


def test_few_bytes_cross_the_link(hvd, slots):
    if len(slots) < 2:
        pytest.skip("one host has no link")

    def one_step(**options):
        weight = nn.Parameter(torch.zeros(1024, 1024))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), **options)
        (weight * hvd.rank()).sum().backward()
        optimizer.step()

    compressed = bytes_on_the_links(hvd, lambda: one_step(compression=hvd.Compression.powersgd()))
    assert bytes_on_the_links(hvd, one_step) > 40 * compressed


def test_what_it_cannot_serve_is_refused(hvd):
    for rank in (0, 1.5, True):
        with pytest.raises(ValueError, match="integer of 1 or more"):
            hvd.Compression.powersgd(rank)
    for op in (hvd.Adasum, hvd.Max):
        with pytest.raises(ValueError, match="needs op=Average or op=Sum"):
            make(hvd, op=op)
    with pytest.raises(TypeError, match=r"only hvdbind\.torch's DistributedOptimizer"):
        hvd.allreduce(torch.ones(9, 9), compression=hvd.Compression.powersgd())
