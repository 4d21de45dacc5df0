"""Broadcasting models and optimizers."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

from harness.torch_training import assert_same_weights, make_model, train, twins


def test_broadcast_parameters(hvd):
    def make(seed):
        model = make_model(seed).append(nn.BatchNorm1d(2))
        model[3].num_batches_tracked += seed
        return model

    root = hvd.size() - 1
    for form in [
        nn.Module.state_dict,
        lambda model: list(model.state_dict(keep_vars=True).items()),
    ]:
        model = make(hvd.rank())
        hvd.broadcast_parameters(form(model), root_rank=root)
        assert_same_weights([model], [make(root)], 0)
    with pytest.raises(ValueError, match="state_dict"):
        hvd.broadcast_parameters(model, root_rank=0)


@pytest.mark.parametrize("dtype", ["bool", "float8_e4m3fn", "bfloat16"])
def test_broadcast_parameters_of_any_dtype(hvd, dtype):
    buffer = torch.tensor([hvd.rank(), hvd.rank() == 0]).to(getattr(torch, dtype))
    hvd.broadcast_parameters({"buffer": buffer}, root_rank=0)
    assert buffer.float().tolist() == [0, 1]


@pytest.mark.parametrize("others_have_state", [False, True])
def test_broadcast_optimizer_state_copies_the_root(hvd, others_have_state):
    def make(rank):
        model = make_model(rank)
        optimizer = torch.optim.AdamW(model.parameters(), 0.1 + rank, betas=(0.5, 0.9 - rank / 10))
        train(model, optimizer, [rank], range(2 + rank if others_have_state or not rank else 0))
        return model, optimizer

    model, optimizer = make(hvd.rank())
    hvd.broadcast_optimizer_state(hvd.DistributedOptimizer(optimizer), root_rank=0)
    ours, roots = optimizer.state_dict(), make(0)[1].state_dict()
    torch.testing.assert_close(ours["state"], roots["state"], rtol=0, atol=0)
    assert ours["param_groups"] == roots["param_groups"]
    assert_same_weights([model], make(hvd.rank()), 0)


def test_state_of_any_kind_and_in_any_place_is_broadcast(hvd):
    def make(rank):
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        flat = torch.arange(4) + 2**60 + rank
        optimizer.state[model[0].bias] = {"flags": torch.tensor([rank == 0]), "part": flat[2:]}
        optimizer.state["shared"] = {"phase": f"phase {rank}"}
        optimizer.flat, optimizer.steps = flat, 5 + rank
        optimizer.scale = {model[0].bias: torch.tensor(1 + rank, dtype=torch.bfloat16)}
        optimizer.noise = torch.Generator().manual_seed(rank)
        return model, optimizer

    model, optimizer = make(hvd.rank())
    calls = []
    if hvd.rank():
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    optimizer.flat += 1
    state = optimizer.state[model[0].bias]
    assert (state["flags"].tolist(), state["part"].tolist()) == ([True], [2**60 + 3, 2**60 + 4])
    assert (optimizer.state["shared"], optimizer.steps) == ({"phase": "phase 0"}, 5)
    torch.testing.assert_close(optimizer.scale[model[0].bias], torch.tensor(1).bfloat16())
    assert torch.equal(optimizer.noise.get_state(), make(0)[1].noise.get_state())
    optimizer.step()
    assert len(calls) == bool(hvd.rank())


@pytest.mark.min_ranks(2)
def test_optimizers_of_different_parameters_are_an_error(hvd):
    optimizer = torch.optim.SGD([torch.ones(1 + hvd.rank())], lr=1)
    with pytest.raises(ValueError, match="same way on every rank") if hvd.rank() else nullcontext():
        hvd.broadcast_optimizer_state(optimizer, root_rank=0)


@pytest.mark.parametrize("flat", [False, True])
def test_torchs_checkpoints_load_into_an_optimizer_that_was_broadcast_fresh(hvd, flat):
    (model, optimizer, _), trained = twins(hvd, torch.optim.Adam)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    states = pytest.importorskip("torch.distributed.checkpoint.state_dict")
    train(*trained)
    options = states.StateDictOptions(flatten_optimizer_state_dict=flat)
    saved = states.get_optimizer_state_dict(*trained[:2], options=options)
    if not flat:  # a load fills in only what the outline has
        outline = states.get_optimizer_state_dict(model, optimizer)
        saved["state"] = {name: saved["state"][name] for name in outline["state"]}
    states.set_optimizer_state_dict(model, optimizer, saved, options=options)
    torch.testing.assert_close(optimizer.state_dict()["state"], trained[1].state_dict()["state"])
    assert_same_weights([model], [make_model()], 0)


def test_the_state_keeps_its_layout_which_a_fused_step_relies_on(hvd):
    layer = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(layer.parameters())
    if hvd.rank() == 0:
        layer(torch.randn(1, 3, 2, 2)).sum().backward()
        optimizer.step()
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    mean = optimizer.state[layer.weight]["exp_avg"]
    assert mean.stride() == layer.weight.stride()
    assert mean.tolist() == hvd.broadcast_object(mean.tolist())


def test_an_empty_state_stays_empty_and_leaves_zero_gradients(hvd):
    model = nn.Sequential(nn.Embedding(3, 2, sparse=True), nn.Linear(2, 1))
    before = [parameter.clone() for parameter in model.parameters()]
    optimizer = hvd.DistributedOptimizer(torch.optim.AdamW(model.parameters(), weight_decay=1))
    hvd.broadcast_optimizer_state(optimizer, root_rank=0, model=model)
    assert [parameter.grad.is_sparse for parameter in model.parameters()] == [True, False, False]
    optimizer.step()  # nothing has used the parameters, so nothing may decay
    assert not optimizer.state
    for parameter, start in zip(model.parameters(), before):
        assert torch.equal(parameter, start) and not parameter.grad.to_dense().any()
