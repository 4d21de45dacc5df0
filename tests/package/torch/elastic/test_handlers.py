"""A TorchState must carry all that its objects hold, back to a commit and to the other ranks."""

import copy
import gc
import pickle
import random
import tracemalloc
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from harness.torch_training import (
    assert_same_weights,
    loss_on,
    make_model,
    momentum_sgd,
    train,
    twins,
)


class Average:
    """It refers to the model in each way that programs do."""

    def __init__(self, model):
        self.model, self.bias, self.view = model, model[0].bias, model[0].weight.data[1]
        self.shadow, self.sums = copy.deepcopy(model), [torch.zeros(4).double()]

    def update(self):
        self.sums[0] += self.view
        self.shadow[0].bias.data.lerp_(self.bias.data, 0.5)


def test_a_plain_object_follows_the_live_model(hvd):
    (model, optimizer, ranks), reference = twins(hvd)
    average, expected = Average(model), Average(reference[0])
    average.sums[0] += hvd.rank()
    average.shadow[0].bias.data += hvd.rank()
    state = hvd.elastic.TorchState(model, optimizer, average=average, later=None)
    state.later = Average(model)
    state.sync()
    for step in range(2):
        for fails in (True, False):
            train(model, optimizer, ranks, [step])
            average.update()
            state.restore() if fails else state.commit()
        train(*reference, [step])
        expected.update()
    assert state.average is average and average.model is model and state.later.model is model
    torch.testing.assert_close(average.sums, expected.sums)
    assert_same_weights([average.shadow], [expected.shadow])


def test_a_state_dict_that_holds_the_optimizer_keeps_it(hvd):
    class Schedule:
        def state_dict(self):
            return vars(self)

        def load_state_dict(self, state):
            vars(self).update(state)

    (model, optimizer, _), _ = twins(hvd)
    schedule = Schedule()
    schedule.optimizer, schedule.step = optimizer, hvd.rank()
    state = hvd.elastic.TorchState(model, optimizer, schedule=schedule)
    state.restore()
    state.sync()
    assert schedule.optimizer is optimizer and schedule.step == 0


@pytest.mark.parametrize("listed", [False, True])
def test_a_loader_keeps_its_own_share_of_the_samples(hvd, listed):
    sampler = hvd.elastic.ElasticSampler(range(12), seed=hvd.rank())
    loader = DataLoader(range(12), sampler=sampler)
    state = hvd.elastic.TorchState(loader=loader, **({"sampler": sampler} if listed else {}))
    state.sync()
    sampler.record_batch(0, 1)
    state.commit()
    sampler.record_batch(1, 1)
    state.restore()
    random.Random(0).shuffle(order := list(range(12)))
    assert state.loader is loader
    assert [int(sample) for sample in loader] == order[hvd.size() + hvd.rank() :: hvd.size()]


def test_a_sampler_from_another_rank_deals_this_ranks_share(hvd):
    sampler = hvd.broadcast_object(hvd.elastic.ElasticSampler(range(12), shuffle=False))
    assert list(sampler) == list(range(hvd.rank(), 12, hvd.size()))


def test_keywords_of_every_type(hvd):
    def make(rank):
        torch.manual_seed(rank)
        weight, outside = (nn.Parameter(torch.rand(1)) for _ in range(2))
        return {
            "nets": {"pair": (make_model(rank), make_model(rank + 9))},
            "optimizer": torch.optim.SGD([outside], lr=1),
            "weight": weight,
            "noise": torch.Generator().manual_seed(rank),
            "dice": random.Random(rank),
            "values": [torch.tensor([rank == 0]), torch.tensor(2**60 + rank), f"rank {rank}"],
        }

    def read(objects):
        outside = objects["optimizer"].param_groups[0]["params"][0]
        tensors = [outside, objects["weight"], objects["nets"]["pair"][1][0].bias]
        drawn = [torch.rand(1, generator=objects["noise"]).item(), state.dice.random()]
        for tensor in tensors:
            drawn.append(tensor.tolist())
            tensor.data += 1
        return drawn + [str(state.values.pop()) for _ in range(3)]

    roots, own = make(0), make(hvd.rank())
    state = hvd.elastic.TorchState(dice=roots["dice"], values=roots["values"])
    expected = read(roots)
    state = hvd.elastic.TorchState(**own)
    state.sync()
    for _ in range(3):
        assert read(own) == expected
        state.restore()


@pytest.mark.min_ranks(2)
def test_a_model_that_only_some_ranks_hold_is_an_error_on_all(hvd):
    state = hvd.elastic.TorchState(teachers=[None if hvd.rank() else make_model()])
    with pytest.raises(ValueError, match=r"Only some ranks have teachers\[0\]"):
        state.sync()


class Stateful(nn.Module):
    def __init__(self, rank):
        super().__init__()
        self.first, self.second, self.dropout = nn.Linear(1, 1), nn.Linear(1, 1), nn.Dropout(0.5)
        self.second.weight = self.first.weight
        self.register_buffer("seen", torch.tensor(rank), persistent=False)
        self.register_buffer("queue", torch.zeros(0))
        self.home = rank

    def advance(self):
        self.seen += 1
        self.queue = torch.cat([self.queue, torch.ones(1)])
        self.dropout.p /= 2
        self.dropout.train(not self.dropout.training)
        self.first.bias.requires_grad_(not self.first.bias.requires_grad)

    def summary(self):
        assert self.second.weight is self.first.weight
        flags = self.dropout.training, self.first.bias.requires_grad
        return int(self.seen), len(self.queue), self.dropout.p, *flags


def test_what_a_model_keeps_outside_its_state_dict(hvd):
    model = Stateful(hvd.rank())
    state = hvd.elastic.TorchState(model)
    if hvd.rank() == 0:  # the others are as new workers
        model.advance()
        state.save()
    state.sync()
    for _ in range(2):
        assert (model.summary(), model.home) == ((1, 1, 0.25, False, False), hvd.rank())
        model.advance()
        model.first.weight.sum().backward()
        state.restore()
        assert model.first.weight.grad is None


def test_a_buffer_that_is_not_persistent_starts_as_that_of_rank_0(hvd):
    model = torch.nn.Linear(1, 1)
    model.register_buffer("table", torch.full((3,), hvd.rank() + 1.0), persistent=False)
    hvd.elastic.TorchState(model).sync()
    assert model.table.tolist() == [1.0] * 3


def test_a_cache_and_the_length_that_describes_it_stay_together(hvd):
    def grow(length):
        model.register_buffer("table", torch.arange(length), persistent=False)
        model.length = length

    model = nn.Module()
    grow(1)
    state = hvd.elastic.TorchState(model)
    grow(9 - hvd.rank())
    state.commit()
    for act in (state.sync, state.restore):
        act()
        assert model.table.tolist() == list(range(model.length))
        grow(2)


class Remembering(nn.Module):
    """It keeps data in plain attributes, and changes them in each way that programs do."""

    def __init__(self, rank, settings):
        super().__init__()
        self.settings, self.labels, self.count = settings, torch.tensor([rank]), 0
        self.queue, self.grown = torch.zeros(4, dtype=torch.bfloat16), torch.zeros(0)
        self.head, self.sparse = self.queue[:1], torch.zeros(2).to_sparse()
        self.start = self.hidden = torch.zeros(1)
        self.moments = SimpleNamespace(mean=np.zeros(2), seen={"flags": [torch.tensor(False)]})
        self.recent, self.dice = deque(maxlen=2), np.random.default_rng(0)
        self.noise = torch.Generator().manual_seed(0)

    def advance(self, value):
        self.queue.data[self.count] = value
        self.count += 1
        self.grown.resize_(self.count).fill_(value)
        self.sparse += torch.ones(2).to_sparse()
        self.hidden = self.hidden + value
        self.moments.mean += value
        self.moments.seen["flags"].append(torch.tensor(True))
        self.recent.append((self.dice.random(), torch.rand(1, generator=self.noise).item()))
        self.settings["heat"] = value
        setattr(self, f"made_{self.count}", torch.tensor(2**60 + value))

    def summary(self):
        shown = {n: v for n, v in vars(self).items() if n not in ("labels", "dice", "noise")}
        return {name: repr(value) for name, value in shown.items() if name != "settings"}


def remembering(*values):
    model = Remembering(0, {})
    for value in values:
        model.advance(value)
    return model.summary()


def test_each_rank_returns_to_its_own_attributes(hvd):
    model, own = Remembering(hvd.rank(), settings := {}), hvd.rank() + 1
    state = hvd.elastic.TorchState(model)
    state.sync()
    model.advance(own)
    state.commit()
    for _ in range(2):
        model.advance(9)
        state.restore()
        state.sync()
        assert model.summary() == remembering(own) and settings == {"heat": own}
    model.advance(7)
    assert model.summary() == remembering(own, 7)


@pytest.mark.parametrize("commits", [False, True])
def test_a_new_worker_gets_the_attributes_that_training_has_changed(hvd, commits):
    model = Remembering(hvd.rank(), settings := {"shard": hvd.rank()})
    state = hvd.elastic.TorchState(model)
    state.register_reset_callbacks([lambda: setattr(model, "labels", torch.tensor([0]))])
    state.sync()
    if hvd.rank():
        state = hvd.elastic.TorchState(model)
    else:
        model.advance(1)
        if commits:
            state.save()
        state.on_reset()
    state.sync()
    assert model.labels == hvd.rank() and settings == {"shard": hvd.rank(), "heat": 1}
    model.advance(2)
    assert model.summary() == remembering(1, 2)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_attributes_with_a_graph_and_aliases_of_parameters(hvd):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.rnn, self.out = nn.GRU(4, 2).double(), nn.Linear(2, 2).double()
            nn.utils.weight_norm(self.rnn, "weight_hh_l0")
            self.row, self.hidden, self.total = self.out.weight.data[0], None, 0

        def forward(self, inputs):
            hidden = None if self.hidden is None else self.hidden.detach()
            outputs, self.hidden = self.rnn(inputs, hidden)
            self.total += outputs.sum()
            return self.out(outputs) + self.row.clone()

    model, reference = Recurrent(), Recurrent()
    optimizer, plain = (torch.optim.SGD(each.parameters(), 0.1) for each in (model, reference))
    state = hvd.elastic.TorchState(model, optimizer)
    if hvd.rank() == 0:
        train(model, optimizer, [0], [0])
        state.save()
    state.sync()
    train(model, optimizer, [9], [0])
    state.restore()
    train(model, optimizer, [0], [1, 2])
    train(reference, plain, [0])
    assert_same_weights([model], [reference])
    torch.testing.assert_close(model.total, reference.total)


def test_a_state_with_an_rnn_can_be_pickled(hvd):
    model = nn.Sequential(nn.GRU(1, 1))
    model.queue = torch.zeros(1)
    state = pickle.loads(pickle.dumps(hvd.elastic.TorchState(model)))
    state.model.queue += 1
    state.restore()
    assert state.model.queue == 0 and state.model(torch.ones(1, 1))[0].requires_grad


def test_a_commit_does_not_copy_a_constant_table_again(hvd):
    model = nn.Module()
    model.table = np.ones(2**20)
    state = hvd.elastic.TorchState(model)
    tracemalloc.start()
    try:
        state.save()
        assert tracemalloc.get_traced_memory()[1] < model.table.nbytes / 2
    finally:
        tracemalloc.stop()


def test_a_new_worker_joins_a_model_that_trains_in_evaluation_mode(hvd):
    state = hvd.elastic.TorchState(model := make_model())
    if hvd.rank() == 0:
        model.eval()
        state.save()
    state.sync()
    assert not any(module.training for module in model.modules())


def test_a_commit_during_evaluation_does_not_end_training_mode(hvd):
    state = hvd.elastic.TorchState(model := make_model())
    model.eval()
    state.commit()
    model.train()
    state.restore()
    assert model.training


def test_a_lazy_model_that_fails_in_its_first_step_and_meets_a_new_worker(hvd):
    torch.manual_seed(hvd.rank())
    model = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
    state = hvd.elastic.TorchState(model, momentum_sgd(model.parameters()))
    if hvd.rank() == 0:
        model(torch.rand(4, 3))
        state.restore()
    state.sync()
    model.eval()(torch.ones(1, 3))
    assert not model[1].running_mean.any()
    assert_same_weights([model], [hvd.broadcast_object(model)], 0)


def test_a_group_that_was_added_since_the_commit_is_gone(hvd):
    pair = twins(hvd, lambda parameters: momentum_sgd(list(parameters)[:-1]))

    def play(model, optimizer, ranks):
        train(model, optimizer, ranks, [0])
        optimizer.add_param_group({"params": model[2].bias})
        train(model, optimizer, ranks, [1, 2])

    state = hvd.elastic.TorchState(*pair[0][:2])
    play(*pair[0])
    state.restore()
    for twin in pair:
        play(*twin)
    assert_same_weights(*pair)


def test_a_new_worker_gets_the_groups_that_were_added(hvd):
    def make_optimizer(parameters):
        return momentum_sgd(list(parameters)[:2])

    ours, reference = twins(hvd, make_optimizer)
    for model, optimizer, _ in [reference, ours][: 1 if hvd.rank() else 2]:
        for parameter in model[2].parameters():
            optimizer.add_param_group({"params": parameter, "lr": 0.5})
    hvd.elastic.TorchState(*ours[:2]).sync()
    train(*ours)
    train(*reference)
    assert_same_weights(ours, reference)


@pytest.mark.min_ranks(2)
@pytest.mark.parametrize("interrupted", [False, True])
def test_a_commit_between_the_passes_of_a_step_loses_none(hvd, interrupted):
    ours, reference = twins(hvd, backward_passes_per_step=2)
    model, optimizer, ranks = ours
    state = hvd.elastic.TorchState(model, optimizer)
    loss_on(model, ranks, 0).backward()
    if interrupted:
        state.on_hosts_updated(0, 0)
        with pytest.raises(hvd.HostsUpdatedInterrupt):
            state.commit()
    else:
        state.commit()
        loss_on(model, ranks, 9).backward()
        optimizer.step()
        optimizer.set_backward_passes_per_step(1)
        state.restore()
    if hvd.rank() == 1:  # as a new worker, it has none of its own
        model.zero_grad()
    state.sync()
    loss_on(model, ranks, 1).backward()
    optimizer.step()
    for step in range(2):
        loss_on(reference[0], reference[2], step).backward()
    reference[1].step()
    assert_same_weights(ours, reference)


@pytest.mark.min_ranks(2)
@pytest.mark.parametrize("then", ["steps", "repeats the pass", "clears", "accumulates"])
@pytest.mark.usefixtures("overlap")
def test_a_commit_between_the_only_pass_and_its_step(hvd, then):
    ours, reference = twins(hvd)
    model, optimizer, ranks = ours
    state = hvd.elastic.TorchState(model, optimizer)
    gc.collect()  # the optimizers of earlier tests
    loss_on(model, ranks, 0).backward()
    if then == "accumulates":
        optimizer.synchronize()
    state.commit()
    state.restore()
    state.sync()
    if then == "clears":
        optimizer.zero_grad()
    if then != "steps":
        loss_on(model, ranks, 0).backward()
    optimizer.step()
    (loss_on(reference[0], reference[2], 0) * (2 if then == "accumulates" else 1)).backward()
    reference[1].step()
    for twin in (ours, reference):
        train(*twin)
    assert_same_weights(ours, reference)


@pytest.mark.usefixtures("overlap")
def test_a_rollback_after_a_pass_with_no_reset(hvd):
    """As after a loss that is not finite. Only some ranks may have started to reduce that pass."""
    ours, reference = twins(hvd)
    state = hvd.elastic.TorchState(*ours[:2])
    loss_on(ours[0], ours[2], 9).backward()
    state.restore()
    for twin in (ours, reference):
        train(*twin)
    assert_same_weights(ours, reference)


@pytest.mark.native
@pytest.mark.min_ranks(2)
def test_a_commit_while_adasum_accumulates(hvd):
    pair = [twins(hvd, op=hvd.Adasum)[0] for _ in range(2)]
    for (model, optimizer, ranks), fails in zip(pair, (True, False)):
        state = hvd.elastic.TorchState(model, optimizer)
        train(model, optimizer, ranks, [0])
        optimizer.zero_grad()
        loss_on(model, [0], 1).backward()
        state.commit()
        if fails:
            state.restore()
        loss_on(model, ranks, 2).backward()
        optimizer.step()
    assert_same_weights(*pair)


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="no GradScaler for CPUs")
@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("moment", ["unscaled", "in a fused step", "stepped"])
def test_a_failure_before_a_scalers_update(hvd, moment, listed):
    def make_optimizer(parameters):
        return torch.optim.SGD(parameters, lr=0.1, fused=moment == "in a fused step")

    def fail(*_):
        raise hvd.HorovodInternalError("lost")

    ours, reference = twins(hvd, make_optimizer, lambda: make_model().float())
    model, optimizer, ranks = ours
    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    state = hvd.elastic.TorchState(model, optimizer, scaler=scaler if listed else None)
    scaler.scale(loss_on(model, ranks, 9)).backward()
    if moment == "stepped":
        scaler.step(optimizer)
    else:
        with optimizer.register_step_pre_hook(fail), pytest.raises(hvd.HorovodInternalError):
            scaler.step(optimizer)
    state.restore()
    scaler.scale(loss_on(model, ranks, 0)).backward()
    scaler.step(optimizer)
    train(*reference, [0])
    assert_same_weights(ours, reference, 1e-6)


def test_a_pickled_state_rolls_back_its_own_objects(hvd):
    ours, reference = twins(hvd)
    schedule = torch.optim.lr_scheduler.StepLR(ours[1], 1)
    state = pickle.loads(pickle.dumps(hvd.elastic.TorchState(*ours[:2], schedule=schedule)))
    for _ in range(2):
        state.restore()
        train(state.model, state.optimizer, ours[2])
        state.schedule.step()
    train(*reference)
    assert_same_weights([state.model], reference)
