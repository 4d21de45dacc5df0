"""Optimizers that wrap others, and models in DDP, against one process on the combined batch."""

import copy
import os
import tempfile
from collections import defaultdict
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from harness.torch_training import (
    assert_same_weights,
    loss_on,
    make_model,
    momentum_sgd,
    train,
    twins,
)

pytestmark = pytest.mark.min_ranks(2)


class Forwarding:
    """As the trainers' wrappers are, it is no torch optimizer."""

    def __init__(self, inner):
        self.inner = inner

    @property
    def param_groups(self):
        return self.inner.param_groups

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self, closure=None):
        return self.inner.step(closure)


class Lookahead(torch.optim.Optimizer):
    """It has state of its own beside the inner one's, and shares that one's groups."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.state = inner, inner.param_groups, defaultdict(dict)
        self.weights = self.param_groups[0]["params"]
        self.slow, self.count = [weight.detach().clone() for weight in self.weights], 0

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self):
        self.inner.step()
        self.count += 1
        for weight, slow in zip(self.weights, self.slow) if self.count % 2 == 0 else ():
            weight.data.copy_(slow.lerp_(weight.data, 0.5))


class Sharpness(Forwarding):
    """SAM: it moves the weights up the gradient, and steps with the gradient there."""

    def first_step(self):
        weights = self.param_groups[0]["params"]
        self.moves = [(weight, 0.1 * weight.grad.sign()) for weight in weights]
        for weight, move in self.moves:
            weight.data += move
        self.zero_grad()

    def second_step(self):
        for weight, move in self.moves:
            weight.data -= move
        self.inner.step()

    def step(self, closure):
        self.first_step()
        closure()
        self.second_step()


def schedule_free(inner):
    optimizer = pytest.importorskip("schedulefree").ScheduleFreeWrapper(inner)
    optimizer.train()
    return optimizer


WRAPPERS = {"forwarding": Forwarding, "lookahead": Lookahead, "schedule-free": schedule_free}


def wrapped_twins(hvd, wrap, **options):
    return twins(hvd, lambda parameters: wrap(momentum_sgd(parameters)), **options)


@pytest.mark.parametrize("kind", list(WRAPPERS))
@pytest.mark.parametrize("distributed", ["outer", "inner", "both"])
def test_a_wrapper_sums_gradients_once(hvd, kind, distributed):
    model, reference = make_model(), make_model()
    optimizer, plain = momentum_sgd(model.parameters()), momentum_sgd(reference.parameters())
    if distributed != "outer":
        optimizer = hvd.DistributedOptimizer(optimizer, op=hvd.Sum)
    optimizer, plain = WRAPPERS[kind](optimizer), WRAPPERS[kind](plain)
    if distributed != "inner":
        optimizer = hvd.DistributedOptimizer(optimizer, op=hvd.Sum)
    for step in range(3):
        optimizer.zero_grad()
        (loss_on(model, [hvd.rank()], step) / hvd.size()).backward()
        optimizer.step()
    train(reference, plain, range(hvd.size()))
    assert_same_weights([model], [reference])


@pytest.mark.parametrize("by_closure", [False, True])
def test_sam_climbs_and_steps_on_reduced_gradients(hvd, by_closure):
    pair = wrapped_twins(hvd, Sharpness)
    for model, optimizer, ranks in pair:
        for step in range(2):

            def backward(model=model, ranks=ranks, step=step):
                loss_on(model, ranks, step).backward()

            optimizer.zero_grad()
            backward()
            if by_closure:
                optimizer.step(backward)
            else:
                optimizer.first_step()
                backward()
                optimizer.second_step()
    assert_same_weights(*pair)


def test_a_wrapper_that_ignores_steps_to_accumulate_as_accelerates_does(hvd):
    class Accumulating(Forwarding):
        def zero_grad(self):
            return self.gradient_state.sync_gradients and super().zero_grad()

        def step(self):
            return self.gradient_state.sync_gradients and super().step()

    pair = wrapped_twins(hvd, Accumulating, op=hvd.Sum, backward_passes_per_step=2)
    for model, optimizer, ranks in pair:
        for step in range(4):
            optimizer.gradient_state = SimpleNamespace(sync_gradients=step % 2)
            (loss_on(model, ranks, step) * len(ranks)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(*pair)


@pytest.mark.parametrize("kind", list(WRAPPERS))
@pytest.mark.parametrize("clears_first", [False, True])
def test_a_wrapper_around_a_distributed_optimizer_with_a_layer_that_a_rank_skips(
    hvd, kind, clears_first
):
    def loss(model, rank, step):
        skips = rank == 1 and step != (1 if clears_first else 0)
        return loss_on(model[:1] if skips else model, [rank], step)

    def make():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Linear(2, 2)).double()

    pair = twins(hvd, make=make)
    for model, inner, ranks in pair:
        optimizer = WRAPPERS[kind](inner)
        for step in range(3):
            if clears_first or step:
                optimizer.zero_grad()
            (sum(loss(model, rank, step) for rank in ranks) / len(ranks)).backward()
            optimizer.step()
    assert_same_weights(*pair)


def test_a_wrapper_sums_once_the_gradients_that_the_program_sets(hvd):
    pair = wrapped_twins(hvd, Forwarding, op=hvd.Sum)
    for model, optimizer, ranks in pair:
        for step in range(4):  # the first are zeros
            for weight in model.parameters():
                weight.grad = torch.full_like(weight, step * sum(rank + 1 for rank in ranks))
            optimizer.step()
    assert_same_weights(*pair)


@pytest.mark.parametrize("between_steps", ["none", "zeros", "stale"])
@pytest.mark.parametrize("op", ["Average", "Sum"])
def test_a_wrapper_that_fills_master_gradients_in_its_step(hvd, op, between_steps):
    class Mastered(Forwarding):
        def __init__(self, weights):
            self.pairs = [(weight, weight.detach().clone().requires_grad_()) for weight in weights]
            super().__init__(momentum_sgd([master for _, master in self.pairs]))

        def zero_grad(self):
            if between_steps != "stale":
                self.inner.zero_grad(set_to_none=between_steps == "none")

        def step(self):
            for weight, master in self.pairs:
                master.grad, weight.grad = weight.grad, None
            self.inner.step()
            for weight, master in self.pairs:
                weight.data.copy_(master.data)

    model, reference = make_model(), twins(hvd)[1]
    optimizer = hvd.DistributedOptimizer(Mastered(model.parameters()), op=getattr(hvd, op))
    for step in range(3):
        optimizer.zero_grad()
        (loss_on(model, [hvd.rank()], step) / (hvd.size() if op == "Sum" else 1)).backward()
        optimizer.step()
    train(*reference)
    assert_same_weights([model], reference)


def test_a_copy_of_a_wrapper_reduces(hvd):
    ours, reference = wrapped_twins(hvd, Forwarding)
    ours = copy.deepcopy(ours)
    train(*ours)
    train(*reference)
    assert_same_weights(ours, reference)


@pytest.mark.parametrize("kind", list(WRAPPERS))
def test_a_broadcast_and_a_rollback_carry_all_of_a_wrapper(hvd, kind):
    """Only rank 0 has trained, and a schedule-free optimizer is left in its other mode."""
    reference = wrapped_twins(hvd, WRAPPERS[kind])[1]
    model = make_model(hvd.rank())
    optimizer = WRAPPERS[kind](momentum_sgd(model.parameters()))
    for each in [reference[:2], (model, optimizer)][: 1 if hvd.rank() else 2]:
        train(*each, [0])
        getattr(each[1], "eval", dict)()
    state = hvd.elastic.TorchState(model, hvd.DistributedOptimizer(optimizer))
    state.sync()
    for each in [(model, optimizer, [9]), (model, optimizer, [hvd.rank()]), reference]:
        getattr(each[1], "train", dict)()
        each[1].param_groups[0]["lr"] /= 2
        train(*each)
        if each[2] == [9]:
            state.restore()
    assert_same_weights([model], reference)


def test_what_cannot_be_wrapped(hvd):
    model = make_model()
    with pytest.raises(TypeError, match="param_groups, step and zero_grad, not Sequential"):
        hvd.DistributedOptimizer(model)
    outer = momentum_sgd(model.parameters())
    outer.part = hvd.DistributedOptimizer(momentum_sgd(model[0].parameters()))
    with pytest.raises(ValueError, match="reduced twice"):
        hvd.DistributedOptimizer(outer, op=hvd.Sum)
    assert hvd.DistributedOptimizer(outer) is outer  # a second average changes nothing


@contextmanager
def torch_group(hvd):
    with tempfile.TemporaryDirectory() as folder:
        store = dist.FileStore(hvd.broadcast_object(os.path.join(folder, "store")), hvd.size())
        dist.init_process_group("gloo", store=store, rank=hvd.rank(), world_size=hvd.size())
        try:
            yield
        finally:
            dist.destroy_process_group()
            del store
            hvd.barrier()


def test_a_model_in_ddp_takes_only_a_plain_optimizer(hvd):
    with torch_group(hvd):
        (model, optimizer, ranks), reference = twins(hvd)
        with pytest.raises(hvd.HorovodInternalError, match="DistributedDataParallel"):
            train(torch.nn.parallel.DistributedDataParallel(model), optimizer, ranks)

        in_ddp = torch.nn.parallel.DistributedDataParallel(make_model())
        beside = twins(hvd)[0]
        train(in_ddp, momentum_sgd(in_ddp.parameters()), ranks)
        train(*beside)
    train(*reference)
    assert_same_weights([in_ddp.module], reference)
    assert_same_weights(beside, reference)


def test_zero_keeps_its_shard_and_is_refused_by_an_elastic_state(hvd):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model, reference = make_model(), twins(hvd, torch.optim.Adam)[1]
    with torch_group(hvd):
        zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=1e-3 + hvd.rank())
        optimizer = hvd.DistributedOptimizer(zero)
        for steps in ([0], [1, 2]):
            hvd.broadcast_optimizer_state(optimizer, root_rank=0)
            train(model, optimizer, [hvd.rank()], steps)
        with pytest.raises(TypeError, match="shards its state"):
            hvd.elastic.TorchState(model, optimizer)
    train(*reference)
    assert_same_weights([model], reference)
