"""DistributedOptimizer and SyncBatchNorm on a card, against one process."""

import gc
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from harness.cards import REHEARSING, keep_busy, spent
from harness.torch_training import (
    assert_same_weights,
    batch,
    loss_on,
    make_model,
    plain_sgd,
    train,
    twins,
)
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


@pytest.mark.parametrize("technique", ["shard_state", "sync_hosts_every", "powersgd"])
def test_each_technique_equals_itself_on_the_host_through_a_checkpoint(hvd, fw, technique):
    options = {
        "shard_state": {"shard_state": True, "clip_norm": 0.1},
        "sync_hosts_every": {"sync_hosts_every": 2, "outer_momentum": 0.5},
        "powersgd": {"compression": hvd.Compression.powersgd(1)},
    }[technique]
    (ours, _), (on_host, _) = twins(hvd, make=on_card(fw), **options), twins(hvd, **options)
    for model, optimizer, ranks in (ours, on_host):
        train(model, optimizer, ranks)
        if technique != "sync_hosts_every":
            optimizer.consolidate_state_dict()
        hvd.broadcast_optimizer_state(optimizer, 0)
        state = hvd.elastic.TorchState(model, optimizer)
        train(model, optimizer, ranks, [9])
        state.restore()
        train(model, optimizer, ranks)
    assert_close([p.cpu() for p in ours[0].parameters()], list(on_host[0].parameters()))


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


def convolutions(fw, channels_last, pairs=1):
    torch.manual_seed(0)
    layers = (nn.Conv2d(2, 2, size, padding="same") for size in [3, 1] * pairs)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return nn.Sequential(*layers).to(fw.device, torch.float64).to(memory_format=layout)


def convolve(fw, model, optimizer, ranks, step, share=1):
    images = torch.stack([batch(rank, step)[0].reshape(2, 2, 5) for rank in ranks])
    optimizer.zero_grad()
    (model(images.to(fw.device)).square().mean() * share).backward()
    optimizer.step()


@pytest.mark.parametrize("first_with_it", [0, 1])
@pytest.mark.usefixtures("overlap")
def test_channels_last_on_all_ranks_or_some_and_across_a_join(hvd, fw, first_with_it):
    """Rank 0 misses the first steps, in which the others agree on their layouts."""
    rank, size = hvd.rank(), hvd.size()
    ours, reference = twins(hvd, plain_sgd, lambda: convolutions(fw, rank >= first_with_it))
    for step in range(2):
        if rank:
            convolve(fw, *ours, step)
        convolve(fw, *reference[:2], range(1, size), step, share=1 - 1 / size)
    hvd.join()
    hvd.broadcast_parameters(ours[0].state_dict(), 1)
    for step in range(2, 5):
        for twin in (ours, reference):
            convolve(fw, *twin, step)
    assert_same_weights(ours, reference)


@pytest.mark.skipif(not REHEARSING, reason="only the simulation counts kernels")
@pytest.mark.frameworks("cuda-nccl")
@pytest.mark.usefixtures("overlap")
def test_channels_last_takes_no_more_kernels(hvd, fw):
    def extra_kernels(channels_last):
        counts = []
        for model, optimizer, _ in twins(
            hvd, plain_sgd, lambda: convolutions(fw, channels_last, 4)
        ):
            for step in range(3):  # the third checks no replicas
                before = spent()
                convolve(fw, model, optimizer, [hvd.rank()], step)
            counts.append((spent() - before)["kernels"])
        return counts[0] - counts[1]

    assert extra_kernels(True) == extra_kernels(False) > 0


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


@pytest.mark.parametrize("is_hidden", [False, True])
@pytest.mark.usefixtures("overlap")
def test_an_edit_is_reported_before_the_weights_move(hvd, fw, is_hidden):
    """torch does not count an edit through `.data`, so only the card can find it."""
    ours, untouched = twins(hvd, make=on_card(fw))
    model, optimizer, ranks = ours
    loss_on(model, ranks, 0).backward()
    if hvd.rank() == 1:
        keep_busy(0.1)
        (model[0].bias.grad.data if is_hidden else model[0].bias.grad).mul_(0.5)
    with pytest.raises(hvd.HorovodInternalError, match="Gradients were changed"):
        optimizer.step()
    assert_same_weights(ours, untouched, tolerance=0)


@pytest.mark.parametrize("rows", [2**9, 2**17])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex128"])
def test_the_checksum_sees_any_power_of_two_a_swap_and_the_last_value(hvd, fw, dtype, rows):
    values = fw.tensor([1, 1.5], dtype).repeat(rows, 1)
    before = checksum_on_card([values.t(), values[0]])
    shifted = torch.cat([values[0, :1], values.view(-1)])[1:].view(values.shape)
    assert torch.equal(checksum_on_card([shifted.t(), values[0]]), before)
    shifted[-1, -1:].mul_(2)
    for edited in (values * 0.5, values / 2**16, -values, values.flip(1), shifted):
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
def test_the_host_waits_for_its_backward_pass_and_not_for_the_reduction(hvd, fw):
    """The op that the peer's card is late for holds up all that follow it."""
    step, own = steady_step(hvd, fw, [8] * 4), fw.tensor([1.0])
    hvd.allreduce(own)
    with torch.cuda.stream(torch.cuda.Stream(fw.device)):
        keep_busy(1.5 * (hvd.rank() == 1))
        hvd.allreduce(own)
    step()
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


@pytest.mark.skipif(not REHEARSING, reason="only the simulation counts bytes")
@pytest.mark.frameworks("cuda-nccl")
@pytest.mark.usefixtures("overlap")
def test_a_step_adds_two_copies_of_the_gradients_and_three_reads(hvd, fw):
    def passes(distributed):
        step, before = steady_step(hvd, fw, [1 << 18] * 2, distributed), spent()
        step()
        return (spent() - before)["bytes"] / (2 << 20)

    assert 4 < passes(distributed=True) - passes(distributed=False) < 7.5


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
