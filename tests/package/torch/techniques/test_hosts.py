"""`sync_hosts_every`, against local SGD and DiLoCo in NumPy."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn

from harness.local_steps import (
    DILOCO,
    INNER_MOMENTUM,
    LOCAL_SGD,
    RATE,
    Simulation,
    batch,
    bytes_on_the_links,
    host_of,
    initial_weights,
)
from harness.replicas import checking
from harness.scalers import needs_a_scaler
from harness.torch_training import assert_same_weights, plain_sgd, train, twins

pytestmark = pytest.mark.native


def make(hvd, fused=None, **options):
    weights = [nn.Parameter(torch.from_numpy(each)) for each in initial_weights()]
    sgd = torch.optim.SGD(weights, RATE, INNER_MOMENTUM, **({"fused": True} if fused else {}))
    return weights, hvd.DistributedOptimizer(sgd, **options)


def loss_of(weights, step, rank):
    x, y = map(torch.from_numpy, batch(step, rank))
    return (x @ weights[0] + weights[1] - y).square().mean()


def take_steps(hvd, weights, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(weights, step, hvd.rank()).backward()
        optimizer.step()


def check(hvd, simulation, weights, tolerance=2e-5):
    simulation.check([each.detach() for each in weights], hvd.rank(), tolerance)


@pytest.mark.usefixtures("overlap")
@pytest.mark.parametrize("options", [LOCAL_SGD, DILOCO])
def test_every_step_equals_the_simulation_and_an_exchange_can_be_forced(hvd, slots, options):
    (weights, optimizer), simulation = make(hvd, **options), Simulation(slots, **options)
    for step in range(11):
        take_steps(hvd, weights, optimizer, [step])
        check(hvd, simulation.train(1), weights)
        for _ in range(2 * (step == 6)):
            optimizer.sync_hosts()
            check(hvd, simulation.sync_hosts(), weights)


def test_an_exchange_in_every_step_is_ordinary_training(hvd):
    ours, reference = twins(hvd, plain_sgd, sync_hosts_every=1)
    train(*ours), train(*reference)
    assert_same_weights(ours, reference)


def test_it_combines_with_local_passes_and_a_cast(hvd, slots):
    options = {"backward_passes_per_step": 2, "compression": hvd.Compression.fp16}
    weights, optimizer = make(hvd, **DILOCO, **options)
    for step in range(14):
        loss_of(weights, step, hvd.rank()).backward()
        if step % 2:
            optimizer.step()
            optimizer.zero_grad()
    check(hvd, Simulation(slots, **DILOCO, passes=2).train(7), weights, 1e-2)


def test_sparse_gradients_and_a_group_that_is_added_within_a_round(hvd):
    table, late = nn.Embedding(8, 2, sparse=True), nn.Parameter(torch.zeros(()))
    nn.init.zeros_(table.weight)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(table.parameters(), 1), sync_hosts_every=2)
    for step in range(2):
        if step:
            optimizer.add_param_group({"params": [late]})
        optimizer.zero_grad()
        (table(torch.tensor(hvd.rank())).sum() + late * hvd.rank() * step).backward()
        optimizer.step()
    expected = -2 / hvd.size() * (torch.arange(8) < hvd.size())
    torch.testing.assert_close(table.weight[:, 1], expected)
    assert late.item() == pytest.approx(-(hvd.size() - 1) / 2)


@needs_a_scaler
@pytest.mark.parametrize("way", ["plain", "unscaled", "fused"])
def test_an_overflow_on_one_host_does_not_put_off_its_exchange(hvd, slots, way):
    (weights, optimizer), simulation = (
        make(hvd, way == "fused", **DILOCO),
        Simulation(slots, **DILOCO),
    )
    scaler = torch.amp.GradScaler("cpu", 64)
    for step in range(7):
        overflows = step in (2, 3)  # the last step of a round, and the first
        optimizer.zero_grad()
        factor = math.inf if overflows and hvd.rank() == 0 else 1
        scaler.scale(loss_of(weights, step, hvd.rank()) * factor).backward()
        optimizer.synchronize()
        if way == "unscaled":
            scaler.unscale_(optimizer)
        with optimizer.skip_synchronize():
            scaler.step(optimizer)
        scaler.update()
        hvd.barrier()
        check(hvd, simulation.train(1, skipping=[0] * overflows), weights)


@pytest.mark.parametrize("way", ["state_dict", "pickle", "commit"])
def test_the_round_and_the_outer_momentum_are_kept(hvd, slots, way):
    weights, optimizer = make(hvd, **DILOCO)
    take_steps(hvd, weights, optimizer, range(4))
    if way == "pickle":
        weights, optimizer = pickle.loads(pickle.dumps((weights, optimizer)))
    elif way == "state_dict":
        saved, (new, optimizer) = copy.deepcopy(optimizer.state_dict()), make(hvd, **DILOCO)
        torch.optim.SGD(new, RATE).load_state_dict(saved)
        optimizer.load_state_dict(saved)
        for each, old in zip(new, weights):
            each.detach().copy_(old.detach())
        weights = new
    else:
        state = hvd.elastic.TorchState(optimizer=optimizer)
        state.commit()
        take_steps(hvd, weights, optimizer, range(20, 23))
        state.restore()
    take_steps(hvd, weights, optimizer, range(4, 10))
    check(hvd, Simulation(slots, **DILOCO).train(10), weights)


def test_after_a_reset_all_hosts_go_on_with_the_round_of_the_first(hvd, slots):
    weights, optimizer = make(hvd, **DILOCO)
    state = hvd.elastic.TorchState(optimizer=optimizer)
    take_steps(hvd, weights, optimizer, range(4))
    state.commit()
    if host_of(hvd.rank(), slots):  # as a new worker would, it is at another point
        optimizer.load_state_dict(torch.optim.SGD(weights, RATE).state_dict())
    state.sync()
    take_steps(hvd, weights, optimizer, range(4, 10))
    check(hvd, Simulation(slots, **DILOCO).train(4).reset(slots).train(6), weights)


@pytest.mark.min_ranks(2)
@checking("error")
def test_an_exchange_compares_the_weights_of_all_ranks(hvd):
    weights, optimizer = make(hvd, **LOCAL_SGD)
    weights[1].detach().add_(hvd.rank())
    with pytest.raises(hvd.HorovodInternalError, match=r"replicas differ: parameter 'noname\.1'"):
        optimizer.sync_hosts()


@pytest.mark.min_ranks(2)
def test_a_join_is_refused(hvd):
    weights, optimizer = make(hvd, **LOCAL_SGD)
    if hvd.rank() == 0:
        with pytest.raises(hvd.HorovodInternalError, match="sync_hosts_every does not allow"):
            take_steps(hvd, weights, optimizer, range(3))
    hvd.join()


def test_the_bytes_on_the_link_fall_with_the_length_of_a_round(hvd, slots):
    if len(slots) < 2:
        pytest.skip("one host has no link")

    def twenty_steps(**options):
        weight = nn.Parameter(torch.zeros(1 << 18))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], 1), **options)
        for _ in range(20):
            optimizer.zero_grad()
            (weight * hvd.rank()).sum().backward()
            optimizer.step()

    plain = bytes_on_the_links(hvd, twenty_steps)
    assert plain > 9 * bytes_on_the_links(hvd, lambda: twenty_steps(sync_hosts_every=10))


def test_what_it_cannot_be_combined_with_is_refused(hvd):
    for options, cause in [
        ({"op": hvd.Adasum}, "op=Adasum"),
        ({"compression": hvd.Compression.powersgd()}, "powersgd cannot be combined"),
        ({"shard_state": True}, "shard_state cannot be combined"),
        ({"process_set": hvd.ProcessSet([0])}, "process_set"),
    ]:
        with pytest.raises(ValueError, match=cause):
            make(hvd, **LOCAL_SGD, **options)
