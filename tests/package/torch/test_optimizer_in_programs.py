"""Programs that plain torch runs must train to the same weights on N ranks."""

import copy
import gc
import io
import pickle
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from harness.inputs import process_sets
from harness.torch_training import (
    assert_same_weights,
    batch,
    loss_on,
    make_model,
    momentum_sgd,
    train,
    twins,
)

pytestmark = [pytest.mark.usefixtures("overlap"), pytest.mark.min_ranks(2)]


def compare(hvd, play):
    """`play` takes what wraps an optimizer and the ranks whose batches it trains on."""
    ours = play(hvd.DistributedOptimizer, [hvd.rank()])
    assert_same_weights([ours], [play(lambda optimizer, **_: optimizer, range(hvd.size()))])


@pytest.mark.parametrize("sparse_as_dense", [False, True])
def test_sparse_adam(hvd, sparse_as_dense):
    def play(wrap, ranks):
        table = nn.Embedding.from_pretrained(torch.ones(6, 2).double(), freeze=False, sparse=True)
        optimizer = torch.optim.SparseAdam(table.parameters(), lr=0.1)
        optimizer = wrap(optimizer, sparse_as_dense=sparse_as_dense)
        for step in range(3):
            optimizer.zero_grad(set_to_none=step != 1)
            losses = [table(torch.tensor([step, r, r])).square().sum() * (r + 1) for r in ranks]
            (sum(losses) / len(losses)).backward()
            grad = table.weight.grad
            optimizer.step()
            assert table.weight.grad.is_sparse and (sparse_as_dense or table.weight.grad is grad)
        return table

    compare(hvd, play)


@pytest.mark.parametrize("idle", ["first", "second", "first on rank 0", "after use", "dropped"])
def test_a_second_optimizer_of_the_same_model(hvd, idle):
    def play(wrap, ranks):
        model, kept = make_model(), []
        if idle != "second" and (0 in ranks or "rank" not in idle):
            kept.append(wrap(momentum_sgd(model.parameters())))
        if idle in ("after use", "dropped"):
            train(model, kept[0], ranks)
        if idle == "dropped":
            kept.clear()
        optimizer = wrap(momentum_sgd(model.parameters()))
        if idle == "second":
            kept.append(wrap(momentum_sgd(model.parameters())))
        train(model, optimizer, ranks, range(5))
        return model

    compare(hvd, play)


def test_an_optimizer_with_attributes_of_its_own(hvd):
    class Decaying(torch.optim.SGD):
        _steps = 0

        def step(self):
            self._steps += 1
            self.param_groups[0]["lr"] = 0.1 / self._steps
            super().step()

    def play(wrap, ranks):
        model = make_model()
        train(model, wrap(Decaying(model.parameters(), 0.1)), ranks)
        return model

    compare(hvd, play)


@pytest.mark.native
@pytest.mark.parametrize("compression", ["none", "fp16"])
def test_gradients_that_are_conjugated_or_expanded_views(hvd, compression):
    def play(wrap, ranks):
        model = nn.ParameterList([torch.ones(3, dtype=torch.cdouble), torch.ones(3).double()])
        optimizer = wrap(momentum_sgd(model), compression=getattr(hvd.Compression, compression))
        losses = [(model[0].conj() * (r + 1j)).real.sum() + model[1].sum() * r for r in ranks]
        for parameter, grad in zip(model, torch.autograd.grad(sum(losses), list(model))):
            parameter.grad = grad if len(ranks) == 1 else grad / len(ranks)
        optimizer.step()
        return model

    compare(hvd, play)


def test_two_optimizers_that_share_a_layer(hvd):
    def play(wrap, ranks):
        model = make_model()
        optimizers = [wrap(momentum_sgd(part.parameters())) for part in (model, model[0])]
        for step in range(3):
            model.zero_grad()
            loss_on(model, ranks, step).backward()
            for optimizer in optimizers:
                optimizer.step()
        return model

    compare(hvd, play)


@pytest.mark.parametrize("checkpointed", [(0, 1, 2), (0,), (2,)], ids=str)
@pytest.mark.parametrize("passes", [1, 2])
def test_a_shared_layer_under_reentrant_checkpointing(hvd, checkpointed, passes):
    def play(wrap, ranks):
        torch.manual_seed(0)
        layer = nn.Linear(4, 4).double()
        optimizer = wrap(momentum_sgd(layer.parameters()), backward_passes_per_step=passes)
        for step in range(3 * passes):
            x = torch.cat([batch(rank, step)[0] for rank in ranks]).requires_grad_()
            for use in range(3):
                x = checkpoint(layer, x, use_reentrant=True) if use in checkpointed else layer(x)
            x.square().mean().backward()
            if step % passes == passes - 1:
                optimizer.step()
                optimizer.zero_grad()
        return layer

    compare(hvd, play)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize(("passes", "allowed"), [(1, 1), (2, 2), (2, 1)])
def test_a_gan_that_clears_gradients_through_its_modules(hvd, set_to_none, passes, allowed):
    def play(wrap, ranks):
        model = make_model()
        generator, critic = model[0], model[2]
        for_generator = wrap(momentum_sgd(generator.parameters()), backward_passes_per_step=allowed)
        for_critic = wrap(momentum_sgd(critic.parameters()), backward_passes_per_step=allowed)
        turns = [(critic, for_critic), *[(generator, for_generator)] * 3] * 3
        for step, (module, optimizer) in enumerate(turns):
            module.zero_grad(set_to_none)
            for part in range(passes):
                loss_on(model, ranks, 2 * step + part).backward()
            optimizer.step()
        return model

    compare(hvd, play)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_gradient_that_one_rank_clears_counts_as_zero(hvd, set_to_none):
    ours, (model, optimizer, ranks) = twins(hvd)
    loss_on(ours[0], [hvd.rank()], 0).backward()
    if hvd.rank() == 1:
        ours[0].zero_grad(set_to_none)
    ours[1].step()
    (sum(loss_on(model, [rank], 0) for rank in ranks if rank != 1) / hvd.size()).backward()
    optimizer.step()
    assert_same_weights(ours, [model])


@pytest.mark.parametrize("op", ["Average", pytest.param("Adasum", marks=pytest.mark.native)])
def test_lazy_modules(hvd, op):
    def play(wrap, ranks):
        model = nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.Linear(8, 2)).double()
        model[2].load_state_dict(make_model()[2].state_dict())
        optimizer = wrap(momentum_sgd(model.parameters()), op=getattr(hvd, op))
        torch.manual_seed(1)
        # Adasum of equal steps is that step.
        train(model, optimizer, ranks if op == "Average" else [0])
        return model

    compare(hvd, play)


def test_a_lazy_module_that_runs_after_the_broadcast_starts_alike(hvd):
    torch.manual_seed(hvd.rank())
    model = nn.Sequential(nn.LazyLinear(2), nn.LazyLinear(2), nn.LazyLinear(2), nn.Linear(2, 1))
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(momentum_sgd(model.parameters()), root_rank=0)
    own_random_state = torch.get_rng_state()
    model(torch.ones(3))
    assert torch.equal(torch.get_rng_state(), own_random_state)
    assert not torch.equal(model[1].weight, model[2].weight)
    assert_same_weights([model], [hvd.broadcast_object(model)], 0)


def test_broadcasting_a_lazy_module_that_only_some_ranks_have_run_fails(hvd):
    model = nn.LazyLinear(2)
    if hvd.rank() == 0:
        model(torch.ones(3))
    with pytest.raises(hvd.HorovodInternalError, match="shape"):
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)


class Versioned(nn.Linear):
    def __init__(self, version, bias):
        super().__init__(1, 1)
        self.extra = {"version": version, "scale": torch.ones(2)}
        nn.init.constant_(self.bias, bias)

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


class Calibrated(nn.Module):
    """It has no tensor by which to know it, and its extra state is a new one each time."""

    def __init__(self, values):
        super().__init__()
        self.values = values

    def get_extra_state(self):
        return torch.tensor(self.values, dtype=torch.bfloat16)

    def set_extra_state(self, state):
        self.values = state.tolist()


def test_a_broadcast_sets_extra_state_in_its_own_module_alone(hvd):
    def make():
        return nn.Sequential(Versioned(hvd.rank(), 0), Calibrated([2] * (hvd.rank() + 1)))

    model, bystander = make(), make()
    state = model.state_dict(prefix="net.")
    hvd.broadcast_parameters(state, root_rank=1)
    assert model[0].extra["version"] == state["net.0._extra_state"]["version"] == 1
    assert model[1].values == [2, 2]

    checkpoint = copy.deepcopy(bystander.state_dict())
    hvd.broadcast_parameters(checkpoint, root_rank=1)
    assert checkpoint["0._extra_state"]["version"] == 1
    assert (bystander[0].extra["version"], len(bystander[1].values)) == (hvd.rank(), hvd.rank() + 1)


def test_extra_state_whose_module_cannot_be_told_is_an_error(hvd):
    twin_modules = [Calibrated([7 + hvd.rank()]) for _ in range(2)]
    with pytest.raises(ValueError, match="load_state_dict") if hvd.rank() else nullcontext():
        hvd.broadcast_parameters(twin_modules[0].state_dict(), root_rank=0)


def test_extra_state_whose_module_is_frozen_out_of_sight_is_an_error(hvd):
    gc.collect()
    model = Versioned(hvd.rank(), 0)
    gc.freeze()
    with pytest.raises(ValueError, match="freeze") if hvd.rank() else nullcontext():
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)


def test_extra_state_in_an_elastic_state(hvd):
    model = Versioned(hvd.rank() + 5, 0)
    elastic = hvd.elastic.TorchState(model)
    elastic.sync()
    for _ in range(2):
        assert model.extra["version"] == 5
        model.extra["version"] += 1
        elastic.restore()


def through_torch_save(objects):
    torch.save(objects, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIERS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda objects: pickle.loads(pickle.dumps(objects)),
    "torch.save": through_torch_save,
}


@pytest.mark.parametrize("how", list(COPIERS))
def test_a_copy_of_an_optimizer_reduces_with_the_same_arguments(hvd, how):
    (model, optimizer, ranks), reference = twins(hvd, op=hvd.Sum, backward_passes_per_step=2)
    torch.optim.lr_scheduler.StepLR(optimizer, 100)  # which leaves a `step` on the instance
    kept = []
    for step in range(4):
        for part in range(2):
            (loss_on(model, ranks, 2 * step + part) / hvd.size()).backward()
            loss_on(reference[0], reference[2], 2 * step + part).backward()
        for each in (optimizer, reference[1]):
            each.step()
            each.zero_grad()
        if hvd.rank() == 0:  # as for the best model so far
            kept.append(COPIERS[how]((model, optimizer)))
        if step % 2 == 0:
            model, optimizer = COPIERS[how]((model, optimizer))
    assert (optimizer.op, optimizer.backward_passes_per_step) == (hvd.Sum, 2)
    assert_same_weights([model], reference)


@pytest.mark.min_ranks(3)
def test_a_copy_of_an_optimizer_keeps_its_process_set(hvd):
    with process_sets(hvd, [0, 2]) as (subset,):
        ours, reference = twins(hvd, process_set=subset)
        ours = COPIERS["pickle"](ours)
        train(*ours)
        train(*reference[:2], subset.ranks if subset.included() else [hvd.rank()])
    assert_same_weights(ours, reference)


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="no GradScaler for CPUs")
def test_all_ranks_skip_an_overflow_in_the_first_step_of_a_copy(hvd):
    model, optimizer, ranks = copy.deepcopy(twins(hvd)[0])
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss_on(model, ranks, 0) * (1 if hvd.rank() else torch.inf)).backward()
    scaler.step(optimizer)
    assert_same_weights([model], [make_model()], 0)


def test_what_horovods_core_refuses_is_also_a_runtime_error(hvd):
    for refused in [
        lambda: hvd.reducescatter(torch.ones(4), op=hvd.Adasum),
        lambda: hvd.reducescatter(torch.tensor(1.0)),
        lambda: hvd.allreduce(torch.tensor([1]), op=hvd.Adasum),
        lambda: hvd.broadcast(torch.ones(1), hvd.size()),
    ]:
        with pytest.raises(RuntimeError) as caught:
            refused()
        assert isinstance(caught.value, ValueError)


def test_deprecations_point_at_the_callers_line(hvd):
    tensor = torch.ones(1, requires_grad=True)
    with pytest.warns(DeprecationWarning, match="deprecated") as caught:
        hvd.allreduce(tensor, average=True)
        hvd.grouped_allreduce_([tensor.detach()], average=True)
        hvd.synchronize(hvd.allreduce_async(tensor, average=False))
        hvd.DistributedOptimizer(momentum_sgd([tensor]), num_groups=1)
    assert [each.filename for each in caught] == [__file__] * 4
