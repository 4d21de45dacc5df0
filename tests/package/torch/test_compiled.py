"""`torch.compile`. Rank 1 runs the collectives eagerly, so a compiled op must pair with it."""

from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from harness.inputs import process_sets, total
from harness.replicas import checking
from harness.torch_training import assert_same_weights, batch, train, twins

pytestmark = [
    pytest.mark.slow,
    pytest.mark.min_ranks(2),
    pytest.mark.skipif(torch.__version__ < "2.10", reason="this torch cannot order custom ops"),
]


def compiled(hvd, function, backend="aot_eager", fullgraph=True):
    torch.compiler.reset()
    if backend == "inductor" and hvd.size() > 2:
        pytest.skip("Inductor is slow to compile, and two ranks show as much")
    if hvd.rank() == 1:
        return function
    return torch.compile(function, backend=backend, fullgraph=fullgraph)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_every_collective_and_its_gradient_equals_the_eager_one(hvd, backend):
    rank, size = hvd.rank(), hvd.size()

    def run(x, target):
        hvd.barrier()
        received, counts = hvd.alltoall(x, [rank % 2] * size)
        results = [
            hvd.allreduce(x.T, name="named", prescale_factor=2.0, compression=hvd.Compression.fp16),
            hvd.allreduce(x.sum(), op=hvd.Sum),
            *hvd.grouped_allreduce([x, x * 3]),
            hvd.broadcast(x, size - 1),
            *hvd.grouped_allgather([x[: rank + 1], x]),
            hvd.reducescatter(x, op=hvd.Sum),
            hvd.allgather(x, exact_gradient=True),
            received,
        ]
        hvd.allreduce_(target, op=hvd.Sum)
        hvd.grouped_allreduce_([target[0], target[1]], op=hvd.Max)
        hvd.broadcast_(target[1], size - 1)
        return results, counts

    def outcome(function):
        x = (torch.arange(2.0 * size + 2).view(-1, 2) * (rank + 1)).requires_grad_()
        target = torch.full([2, 2], rank + 1.0)
        results, counts = function(x, target)
        sum((result**2).sum() * (rank + 1) for result in results).backward()
        return results, counts, target, x.grad

    ours, eager = outcome(compiled(hvd, run, backend)), outcome(run)
    torch.testing.assert_close(ours, eager)
    assert (ours[2] == total(hvd)).all()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_no_op_is_dropped_merged_or_moved(hvd, backend):
    rank, summed = hvd.rank(), total(hvd)

    def run(own):
        late = own + (torch.ones(64, 64) * own).matrix_power(4).tanh().max().gt(2)
        first = hvd.allreduce(own if rank else late, op=hvd.Sum)
        hvd.allreduce(own * 100, op=hvd.Sum)
        twins = [hvd.allreduce(own, op=hvd.Sum) for _ in range(2)]
        for step in range(4):
            if step % 2:
                own = own + hvd.allreduce(own * 0 + step, op=hvd.Sum)
        return torch.stack([first, twins[rank % 2], own])

    function = compiled(hvd, run, backend)
    for _ in range(3):
        results = function(torch.tensor(rank + 1.0))
        assert results.tolist() == [summed, summed, rank + 1 + 4 * hvd.size()]


def test_sizes_may_change_and_a_process_set_may_be_used(hvd):
    with process_sets(hvd, [0]) as (alone,):

        def run(x):
            share = hvd.reducescatter(x, op=hvd.Sum)
            return hvd.allreduce(share, process_set=alone) if alone.included() else share

        function = compiled(hvd, run)
        for rows in (4, 5, 7):
            x = torch.arange(float(rows))
            expected = (x * hvd.size()).tensor_split(hvd.size())[hvd.rank()]
            assert function(x).tolist() == expected.tolist()


def test_a_mismatch_raises_our_error_and_the_job_goes_on(hvd):
    function = compiled(hvd, lambda x: hvd.allreduce(x, op=hvd.Sum) + 1)
    with pytest.raises(hvd.HorovodInternalError, match="Mismatched"):
        function(torch.ones(hvd.rank() + 1))
    assert function(torch.ones(1)).item() == hvd.size() + 1


def test_handles_and_objects_end_the_graph_and_keep_their_place(hvd):
    def run(own):
        handle = hvd.allreduce_async(own * 2, op=hvd.Sum)
        between = hvd.allreduce(own, op=hvd.Sum)
        return hvd.synchronize(handle) + between * hvd.broadcast_object(10)

    function = compiled(hvd, run, fullgraph=False)
    assert function(torch.tensor(hvd.rank() + 1.0)).item() == 12 * total(hvd)


@pytest.mark.parametrize("construct", ["cond", "checkpoint"])
def test_inside_cond_or_checkpointing_an_op_keeps_its_place_or_raises(hvd, construct):
    def inner(x):
        return hvd.allreduce(x * 10, op=hvd.Sum).sin()

    def run(x):
        first = hvd.allreduce(x, op=hvd.Sum)
        if construct == "cond":
            return first + torch.cond(x > 0, inner, torch.cos, [x])
        return first + checkpoint(inner, x, use_reentrant=False)

    torch.compiler.reset()
    x, summed = torch.tensor(hvd.rank() + 1.0, requires_grad=True), torch.tensor(total(hvd))
    try:
        result = torch.compile(run, backend="aot_eager")(x)
    except torch._dynamo.exc.TorchDynamoException:
        pass
    else:
        result.backward()
        torch.testing.assert_close(result, summed + (10.0 * summed).sin())
        torch.testing.assert_close(x.grad, hvd.size() * (1 + 10 * (10.0 * summed).cos()))
    assert hvd.allreduce(x.detach(), op=hvd.Sum) == summed


@pytest.mark.parametrize("part", ["model", "optimizer", "whole"])
@pytest.mark.usefixtures("overlap")
@checking("error")
def test_compiled_training_equals_one_process(hvd, part):
    ours, reference = twins(hvd)
    model, optimizer, _ = ours
    graphs = mock.Mock(wraps=torch._dynamo.lookup_backend("aot_eager"), __name__="counting")

    def compile_if(wanted, function):
        return torch.compile(function, backend=graphs) if part == wanted else function

    torch.compiler.reset()
    forward, update = compile_if("model", model), compile_if("optimizer", optimizer.step)

    def step(inputs, targets):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(forward(inputs), targets).backward()
        update()

    step, counts = compile_if("whole", step), []
    for number in range(5):
        step(*batch(hvd.rank(), number))
        counts.append(graphs.call_count)
    train(*reference, range(5))
    assert_same_weights(ours, reference)
    assert 0 < counts[2] == counts[-1]


def test_sync_batch_norm_compiles_whole(hvd):
    x = torch.randn(hvd.size(), 4, 3, generator=torch.Generator().manual_seed(0))
    ours = compiled(hvd, hvd.SyncBatchNorm(3))(x[hvd.rank()])
    expected = torch.nn.BatchNorm1d(3)(x.flatten(0, 1)).view_as(x)[hvd.rank()]
    torch.testing.assert_close(ours, expected)
