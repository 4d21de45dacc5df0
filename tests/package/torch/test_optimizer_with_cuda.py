"""DistributedOptimizer and SyncBatchNorm on a card, against one process."""

import gc
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from harness.cards import keep_busy
from harness.torch_training import (
    assert_same_weights,
    batch,
    loss_on,
    make_model,
    plain_sgd,
    train,
    twins,
)
from hvdbind.common.elastic import ObjectState
from hvdbind.torch.edits import checksum_on_card

pytestmark = [pytest.mark.native, pytest.mark.min_ranks(2)]


def on_card(fw, dtype=torch.float64):
    return lambda: make_model().to(fw.device, dtype)


@pytest.mark.usefixtures("overlap")
def test_plain_training(hvd, fw):
    ours, reference = twins(hvd, make=on_card(fw))
    for twin in (ours, reference):
        train(*twin)
    assert_same_weights(ours, reference)


@pytest.mark.parametrize("compression", ["fp16", "bf16"])
@pytest.mark.usefixtures("overlap")
def test_compression(hvd, fw, compression):
    compressor = getattr(hvd.Compression, compression)
    ours, reference = twins(hvd, make=on_card(fw, torch.float32), compression=compressor)
    for twin in (ours, reference):
        train(*twin)
    assert_same_weights(ours, reference, tolerance=3e-3)
    assert not torch.equal(ours[0][0].weight, reference[0][0].weight)


@pytest.mark.usefixtures("overlap")
def test_accumulation_and_a_model_that_is_partly_on_the_host(hvd, fw):
    def make():
        model = make_model()
        model[2].to(fw.device).register_forward_pre_hook(lambda _, inputs: inputs[0].to(fw.device))
        model[2].register_forward_hook(lambda _, inputs, output: output.cpu())
        return model

    ours, reference = twins(hvd, make=make, backward_passes_per_step=2)
    for model, optimizer, ranks in (ours, reference):
        for step in range(6):
            loss_on(model, ranks, step).backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad(set_to_none=step < 2)
    assert_same_weights(ours, reference)


@pytest.mark.usefixtures("overlap")
def test_channels_last_on_some_ranks_only(hvd, fw):
    def make():
        torch.manual_seed(0)
        layout = torch.channels_last if hvd.rank() else torch.contiguous_format
        return nn.Conv2d(2, 3, 2).to(fw.device, torch.float64).to(memory_format=layout)

    ours, reference = twins(hvd, make=make)
    for model, optimizer, ranks in (ours, reference):
        images = torch.stack([batch(rank, 0)[0].reshape(2, 2, 5) for rank in ranks])
        model(images.to(fw.device)).square().mean().backward()
        optimizer.step()
    assert_same_weights(ours, reference)


@pytest.mark.usefixtures("overlap")
def test_autocast_a_grad_scaler_and_clipping(hvd, fw):
    """One rank overflows in step 1, which all must skip."""
    ours, reference = twins(hvd, make=on_card(fw, torch.float32))
    for twin in (ours, reference):
        model, optimizer, ranks = twin
        scaler = torch.amp.GradScaler(fw.device.type, init_scale=256)
        for step in range(4):
            optimizer.zero_grad()
            with torch.autocast(fw.device.type, torch.float16):
                loss = loss_on(model, ranks, step) * (1e30 if step == 1 and 1 in ranks else 1)
            scaler.scale(loss).backward()
            if twin is ours:
                optimizer.synchronize()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            with optimizer.skip_synchronize() if twin is ours else nullcontext():
                scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 128
    assert_same_weights(ours, reference, tolerance=2e-3)


@pytest.mark.usefixtures("overlap")
def test_a_layer_on_a_slow_side_stream(hvd, fw):
    """Only a card's autograd follows streams, so on the simulation each layer has its own pass."""
    ours, reference = twins(hvd, plain_sgd, make=on_card(fw))
    side, main = torch.cuda.Stream(fw.device), torch.cuda.current_stream()
    for model, optimizer, ranks in (ours, reference):
        factor = sum(ranks) / len(ranks) + 1
        side.wait_stream(main)
        with torch.cuda.stream(side):
            keep_busy(0.2)
            sum(p.square().sum() * factor for p in model[0].parameters()).backward()
        sum(p.square().sum() * factor for p in model[2].parameters()).backward()
        main.wait_stream(side)
        optimizer.step()
    assert_same_weights(ours, reference)


def test_sync_batch_norm_on_uneven_batches(hvd, fw):
    parts = [batch(rank, 0)[0][rank:].to(fw.device) for rank in range(hvd.size())]
    own, whole = parts[hvd.rank()].clone().requires_grad_(), torch.cat(parts).requires_grad_()
    ours, plain = (
        kind(4).to(fw.device, torch.float64) for kind in (hvd.SyncBatchNorm, nn.BatchNorm1d)
    )
    outputs = ours(own), plain(whole)
    for output in outputs:
        output.pow(3).sum().backward()
    lengths = list(map(len, parts))
    assert_close(outputs[0], outputs[1].split(lengths)[hvd.rank()])
    assert_close(own.grad, whole.grad.split(lengths)[hvd.rank()])
    assert_close(ours.running_var, plain.running_var)


@pytest.mark.usefixtures("overlap")
def test_join_after_uneven_numbers_of_steps(hvd, fw):
    ours, (model, optimizer, _) = twins(hvd, plain_sgd, make=on_card(fw))
    train(*ours, steps=range(hvd.rank() + 1))
    hvd.broadcast_parameters(ours[0].state_dict(), hvd.join())
    for step in range(hvd.size()):
        optimizer.zero_grad()
        present = range(step, hvd.size())
        (loss_on(model, present, step) * len(present) / hvd.size()).backward()
        optimizer.step()
    assert_same_weights(ours, [model])


@pytest.mark.usefixtures("overlap")
def test_gradients_that_the_model_clears_are_reduced_afresh(hvd, fw):
    ours, reference = twins(hvd, make=on_card(fw))
    for model, optimizer, ranks in (ours, reference):
        for step, set_to_none in enumerate([True, False]):
            loss_on(model, ranks, 9).backward()
            model.zero_grad(set_to_none)
            loss_on(model, ranks, step).backward()
            optimizer.step()
    assert_same_weights(ours, reference)


@pytest.mark.usefixtures("overlap")
def test_an_edit_that_torch_counts_is_reported_by_its_own_step(hvd, fw):
    (model, optimizer, ranks), _ = twins(hvd, make=on_card(fw))
    loss_on(model, ranks, 0).backward()
    model[0].bias.grad.mul_(0.5 if hvd.rank() == 1 else 1)
    with pytest.raises(hvd.HorovodInternalError, match="Gradients were changed"):
        optimizer.step()


@pytest.mark.parametrize("finder", ["step", "commit"])
@pytest.mark.usefixtures("overlap")
def test_a_hidden_edit_is_reported_by_the_next(hvd, fw, finder):
    (model, optimizer, ranks), _ = twins(hvd, make=on_card(fw))
    loss_on(model, ranks, 0).backward()
    if hvd.rank() == 1 or finder == "commit":
        model[0].bias.grad.data.mul_(0.5)
    optimizer.step()
    if finder == "step":
        torch.cuda.synchronize()
        find = partial(train, model, optimizer, ranks, [1])
    else:
        find = ObjectState(hvd.broadcast_object, hvd.rank).commit
    with pytest.raises(hvd.HorovodInternalError, match=r"Gradients were changed.*an earlier step"):
        find()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex128"])
def test_the_checksum_sees_any_power_of_two_and_a_swap(hvd, fw, dtype):
    values = fw.tensor([[1, 1.5]] * 2**15, dtype)
    before = checksum_on_card([values.t(), values[0]])
    assert torch.equal(checksum_on_card([values.clone().t(), values[0]]), before)
    for edited in (values * 0.5, values / 2**16, -values, values.flip(1)):
        assert not torch.equal(checksum_on_card([edited.t(), values[0]]), before)


def steady_step(hvd, fw, lengths, distributed=True):
    """A function that makes one, for parameters of these lengths."""
    model = nn.ParameterList(torch.ones(length, device=fw.device) for length in lengths)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if distributed:
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())

    def step():
        optimizer.zero_grad()
        sum(parameter.square().sum() for parameter in model).backward()
        optimizer.step()

    for _ in range(7):  # the last of them checks the replicas, which the next four do not
        step()
    return step


@pytest.mark.frameworks("cuda-nccl")
@pytest.mark.usefixtures("overlap")
def test_the_host_runs_ahead_of_the_card(hvd, fw):
    step = steady_step(hvd, fw, [8] * 4)
    keep_busy(1.5)
    step()
    step()
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


@pytest.mark.frameworks("cuda-nccl")
@pytest.mark.usefixtures("overlap")
def test_a_step_takes_at_most_one_more_copy_of_the_gradients_and_a_bucket(hvd, fw):
    def peak_mib(distributed):
        gc.collect()
        torch.cuda.synchronize()
        before = torch.cuda.memory_allocated()
        step = steady_step(hvd, fw, [1 << 19] * 30, distributed)
        torch.cuda.reset_peak_memory_stats()
        step()
        return (torch.cuda.max_memory_allocated() - before) / (1 << 20)

    alone = peak_mib(distributed=False)
    assert alone >= 2 * 60 and peak_mib(distributed=True) - alone <= 60 + 28
