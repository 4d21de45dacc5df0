"""Training on N ranks against one process on the combined batch."""

import copy
import functools
import gc
import time
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from harness.inputs import adasum, process_sets, total
from harness.torch_training import (
    assert_same_weights,
    loss_on,
    make_model,
    momentum_sgd,
    plain_sgd,
    train,
    twins,
)

pytestmark = pytest.mark.usefixtures("overlap")

OPTIMIZERS = {"sgd": momentum_sgd, "adamw": functools.partial(torch.optim.AdamW, lr=0.05)}


@pytest.mark.parametrize("kind", list(OPTIMIZERS))
@pytest.mark.parametrize(
    "options", [{}, {"groups": 3}, {"gradient_predivide_factor": 4.0}], ids=str
)
def test_training_equals_one_process(hvd, kind, options):
    pair = twins(hvd, OPTIMIZERS[kind], **options)
    for twin in pair:
        train(*twin)
    assert_same_weights(*pair)


def test_a_model_of_many_buckets_with_parameters_listed_in_any_order(hvd):
    def make():
        torch.manual_seed(0)
        wide = [nn.Linear(4, 800), nn.Linear(800, 800), nn.Linear(800, 800), nn.Linear(800, 2)]
        return nn.Sequential(*wide).double()

    def make_optimizer(parameters):
        return torch.optim.SGD(list(parameters)[:: -1 if hvd.rank() % 2 else 1], lr=0.01)

    pair = twins(hvd, make_optimizer, make)
    for twin in pair:
        train(*twin)
    assert_same_weights(*pair)


@pytest.mark.min_ranks(2)
def test_reduction_starts_during_the_backward_pass(hvd):
    events = []

    class Spy(hvd.Compression.none):
        @staticmethod
        def compress(tensor):
            events.append(tuple(tensor.shape))
            return tensor, None

    model = make_model()
    groups = [list(model[2].parameters())]
    optimizer = hvd.DistributedOptimizer(plain_sgd(model.parameters()), None, Spy, groups=groups)
    model[0].weight.register_hook(lambda grad: events.append("first layer"))
    train(model, optimizer, [hvd.rank()], range(1))
    assert events[:3] == [(2, 8), (2,), "first layer"]


def test_a_gradient_and_views_of_it_show_the_reduced_values(hvd):
    pair = twins(hvd)
    held = []
    for model, _, ranks in pair:
        loss_on(model, ranks, 0).backward()
        held.append([model[0].weight.grad, model[0].bias.grad.data, model[2].bias.grad.numpy()])
    pair[0][1].synchronize()
    torch.testing.assert_close(*held)


def test_a_view_of_a_gradient_follows_it_from_step_to_step(hvd):
    pair = twins(hvd)
    for twin in pair:
        train(*twin, [0])
    view = np.from_dlpack(pair[0][0][0].weight.grad)
    for step in range(1, 4):
        for model, optimizer, ranks in pair:
            optimizer.zero_grad(set_to_none=False)
            loss_on(model, ranks, step).backward()
            optimizer.step()
        np.testing.assert_allclose(view, pair[1][0][0].weight.grad)


@pytest.mark.min_ranks(2)
def test_replacing_a_gradients_memory_while_a_peer_is_late_is_an_edit(hvd):
    weight = nn.Parameter(torch.zeros(10_000_000))  # so large that freeing it unmaps it
    optimizer = hvd.DistributedOptimizer(plain_sgd([weight]))
    time.sleep(0.1 * (hvd.rank() == 0))
    (weight * (hvd.rank() + 2)).sum().backward()
    weight.grad.data = weight.grad.data.clamp(-1, 1)
    with pytest.raises(hvd.HorovodInternalError, match="changed after backward"):
        optimizer.step()


def test_gradients_that_share_memory_are_summed_once(hvd):
    first, second = (nn.Parameter(torch.zeros(100_000)) for _ in range(2))
    optimizer = hvd.DistributedOptimizer(plain_sgd([first, second]), op=hvd.Sum, groups=2)
    first.grad = second.grad = torch.full([100_000], hvd.rank() + 1.0)
    optimizer.synchronize()
    assert first.grad.unique().tolist() == second.grad.unique().tolist() == [total(hvd)]


def test_sum_and_compression(hvd):
    ours, reference = twins(hvd, plain_sgd, op=hvd.Sum, compression=hvd.Compression.fp16)
    reference[1].param_groups[0]["lr"] *= hvd.size()
    train(*ours)
    train(*reference)
    assert_same_weights(ours, reference, 2e-3)


def test_local_passes_are_summed(hvd):
    pair = twins(hvd, backward_passes_per_step=2)
    for model, optimizer, ranks in pair:
        for passes in [2, 2, 1]:
            optimizer.zero_grad()
            for step in range(passes):
                loss_on(model, ranks, step).backward()
            optimizer.step()
    assert_same_weights(*pair)


@pytest.mark.min_ranks(2)
def test_an_extra_backward_pass_is_an_error_until_allowed(hvd):
    gc.collect()  # beside the optimizer of an earlier test, the pass might be meant for that
    ours, reference = twins(hvd)
    model, optimizer, ranks = ours
    loss_on(model, ranks, 0).backward()
    with pytest.raises(AssertionError, match="more than backward_passes_per_step"):
        loss_on(model, ranks, 0).backward()
    optimizer.set_backward_passes_per_step(2)
    for model, optimizer, ranks in (ours, reference):
        optimizer.zero_grad()
        loss_on(model, ranks, 0).backward()
        loss_on(model, ranks, 1).backward()
        optimizer.step()
    assert_same_weights(ours, reference)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_parameters_that_some_ranks_or_none_use(hvd, set_to_none):
    def make():
        return nn.ParameterDict({name: torch.ones(3).double() for name in ["all", "one", "none"]})

    ours, reference = twins(hvd, make=make)
    for model, optimizer, ranks in (ours, reference):
        for _ in range(3):
            optimizer.zero_grad(set_to_none=set_to_none)
            losses = [model["all"] ** 2 * (r + 1) + (0 if r else model["one"] ** 3) for r in ranks]
            (sum(losses).sum() / len(losses)).backward()
            optimizer.step()
    assert_same_weights(ours, reference)
    assert hvd.size() == 1 or ours[0]["none"].grad.tolist() == [0, 0, 0]


def test_parameters_that_are_unfrozen_or_added_later(hvd):
    def make():
        model = make_model()
        model[0].weight.requires_grad_(False)
        return model

    pair = twins(hvd, lambda parameters: momentum_sgd(list(parameters)[:-1]), make)
    for model, optimizer, ranks in pair:
        train(model, optimizer, ranks)
        model[0].weight.requires_grad_(True)
        optimizer.add_param_group({"params": model[2].bias})
        train(model, optimizer, ranks)
    assert_same_weights(*pair)


def test_synchronize_clip_and_step(hvd):
    ours, reference = twins(hvd, op=hvd.Sum)  # a second reduction would show
    model, optimizer, ranks = ours
    loss_on(model, ranks, 0).backward()
    optimizer.synchronize()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    with optimizer.skip_synchronize():
        optimizer.step()
    model, optimizer, ranks = reference
    (loss_on(model, ranks, 0) * hvd.size()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    assert_same_weights(ours, reference)


@pytest.mark.min_ranks(2)
def test_every_synchronize_reduces_again_and_a_step_after_one_warns(hvd):
    weight = nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), op=hvd.Sum)
    weight.sum().backward()
    optimizer.synchronize()
    if hvd.rank() == 0:
        weight.sum().backward()
    optimizer.synchronize()
    assert weight.grad.item() == hvd.size() ** 2 + 1
    with pytest.warns(UserWarning, match=r"^optimizer.step\(\) called without optimizer.skip_sync"):
        optimizer.step()
    assert weight.item() == -(hvd.size() ** 3 + hvd.size())


@pytest.mark.min_ranks(2)
@pytest.mark.parametrize("edit", ["clip", "data"])
def test_an_edit_before_synchronize_is_an_error_on_every_rank(hvd, edit):
    ours, reference = twins(hvd)
    model, optimizer, ranks = ours
    loss_on(model, ranks, 0).backward()
    if hvd.rank() == 1 and edit == "clip":
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    elif hvd.rank() == 1:
        model[0].weight.grad.data[3, 1] = 0
    with pytest.raises(hvd.HorovodInternalError, match=r"clip_norm.*synchronize\(\) before"):
        optimizer.step()
    train(*ours)
    train(*reference)
    assert_same_weights(ours, reference)


@pytest.mark.min_ranks(2)
def test_skipping_without_synchronizing_is_an_error(hvd):
    (model, optimizer, ranks), _ = twins(hvd)
    loss_on(model, ranks, 0).backward()
    with optimizer.skip_synchronize(), pytest.raises(AssertionError, match="not been reduced"):
        optimizer.step()
    optimizer.zero_grad()


def test_a_gan_drops_the_gradients_that_its_other_optimizer_left(hvd):
    def play(wrap, ranks):
        model = make_model()
        optimizers = [wrap(momentum_sgd(layer.parameters())) for layer in (model[0], model[2])]
        for step in range(4):
            optimizers[step % 2].zero_grad()
            loss_on(model, ranks, step).backward()
            optimizers[step % 2].step()
        optimizers[0].zero_grad()
        return [model]

    ours = play(hvd.DistributedOptimizer, [hvd.rank()])
    assert_same_weights(ours, play(lambda optimizer: optimizer, range(hvd.size())))


@pytest.mark.min_ranks(2)
def test_ranks_that_disagree_on_dropping_gradients_all_fail(hvd):
    ours, reference = twins(hvd)
    model, optimizer, ranks = ours
    loss_on(model, ranks, 0).backward()
    with pytest.raises(hvd.HorovodInternalError, match="zero_grad"):
        optimizer.step() if hvd.rank() else optimizer.zero_grad()
    train(*ours)
    train(*reference)
    assert_same_weights(ours, reference)


def test_equal_models_do_not_clash_even_if_one_rank_builds_an_extra_optimizer(hvd):
    if hvd.rank() == 0:
        twins(hvd)
    pairs = [twins(hvd), twins(hvd)]
    for step, ((model, _, ranks), reference) in list(enumerate(pairs))[:: 1 - hvd.rank() % 2 * 2]:
        loss_on(model, ranks, step).backward()
        train(*reference, [step])
    for ours, reference in pairs:
        ours[1].step()
        assert_same_weights(ours, reference)


def test_wrapping_keeps_state_hooks_and_a_scheduler(hvd):
    def play(wrap, ranks):
        model, calls = make_model(), []
        optimizer = momentum_sgd(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        train(model, optimizer, [0], [9])
        optimizer = wrap(optimizer)
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        for step in range(3):
            train(model, optimizer, ranks, [step])
            scheduler.step()
        assert (len(calls), optimizer.defaults["momentum"]) == (4, 0.9)
        return [model]

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ours = play(hvd.DistributedOptimizer, [hvd.rank()])
    assert_same_weights(ours, play(lambda optimizer: optimizer, range(hvd.size())))


def test_lbfgs_agrees_on_its_line_search(hvd):
    pair = twins(
        hvd, functools.partial(torch.optim.LBFGS, max_iter=5, line_search_fn="strong_wolfe")
    )

    def closure(model, optimizer, ranks):
        optimizer.zero_grad()
        loss = loss_on(model, ranks, 0)
        loss.backward()
        return loss

    ours, reference = (twin[1].step(functools.partial(closure, *twin)).item() for twin in pair)
    assert ours == pytest.approx(reference)
    assert_same_weights(*pair, 1e-7)


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="no GradScaler for CPUs")
@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_on_one_rank_makes_all_skip_the_step(hvd, fused):
    pair = twins(
        hvd, functools.partial(torch.optim.Adam, fused=fused), lambda: make_model().float()
    )
    for model, optimizer, ranks in pair:
        scaler = torch.amp.GradScaler("cpu", init_scale=8)
        for step in range(3):
            optimizer.zero_grad()
            factor = float("inf") if step == 1 and 0 in ranks else 1
            scaler.scale(loss_on(model, ranks, step) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 4
    assert_same_weights(*pair, 1e-5)


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="no GradScaler for CPUs")
@pytest.mark.min_ranks(2)
def test_unscaling_before_synchronize_is_an_error(hvd):
    (model, optimizer, ranks), _ = twins(hvd)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss_on(model, ranks, 0)).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(hvd.HorovodInternalError, match="synchronize"):
        scaler.step(optimizer)


@pytest.mark.parametrize("sparse_as_dense", [False, True])
@pytest.mark.parametrize("absence", ["unused", "joined"])
def test_sparse_gradients_with_a_rank_that_has_none(hvd, absence, sparse_as_dense):
    def make():
        return nn.Embedding.from_pretrained(torch.ones(6, 2).double(), freeze=False, sparse=True)

    def loss(model, rank):
        return (model(torch.tensor([0, rank, rank])) ** 2).sum() * (rank + 1)

    ours, reference = twins(hvd, plain_sgd, make, sparse_as_dense=sparse_as_dense)
    (model, optimizer, _), absent = ours, 1
    if hvd.rank() != absent:
        loss(model, hvd.rank()).backward()
    if hvd.rank() != absent or absence == "unused":
        optimizer.step()
        assert hvd.size() == 1 or model.weight.grad.is_sparse != sparse_as_dense
        (sum(loss(reference[0], r) for r in reference[2] if r != absent) / hvd.size()).backward()
        reference[1].step()
    hvd.join()
    assert_same_weights(ours, reference)


def test_a_rank_that_took_no_step_with_one_optimizer_trains_with_the_next(hvd):
    train(*twins(hvd)[0], range(hvd.rank()))
    hvd.join()
    pair = twins(hvd)
    for twin in pair:
        train(*twin)
    assert_same_weights(*pair)


def test_uneven_steps_with_join(hvd):
    ours, (model, optimizer, _) = twins(hvd)
    train(*ours, range(hvd.rank() + 1))
    hvd.join()
    for step in range(hvd.rank() + 1):
        present = range(step, hvd.size())
        optimizer.zero_grad()
        (loss_on(model, present, step) * len(present) / hvd.size()).backward()
        optimizer.step()
    assert_same_weights(ours, [model])


@pytest.mark.min_ranks(3)
def test_a_process_set_trains_together_and_the_rest_alone(hvd):
    with process_sets(hvd, [0, 2]) as (subset,):
        ours, reference = twins(hvd, process_set=subset)
        train(*ours)
        train(*reference[:2], subset.ranks if subset.included() else [hvd.rank()])
    assert_same_weights(ours, reference)


@pytest.mark.native
def test_adasum_combines_the_ranks_steps(hvd):
    ours, _ = twins(hvd, OPTIMIZERS["adamw"], op=hvd.Adasum)
    train(*ours, [0])
    alone = [make_model() for _ in range(hvd.size())]
    for rank, model in enumerate(alone):
        train(model, OPTIMIZERS["adamw"](model.parameters()), [rank], [0])
    for name, start in make_model().state_dict().items():
        change = adasum([(model.state_dict()[name] - start).numpy() for model in alone])
        torch.testing.assert_close(ours[0].state_dict()[name], start + torch.from_numpy(change))


def test_bad_arguments_leave_the_optimizer_as_it_was(hvd):
    model = make_model()
    optimizer, named = plain_sgd(model.parameters()), list(model.named_parameters())
    for message, options in [
        ("sequence of tuples", {"named_parameters": model.parameters()}),
        ("must be unique", {"named_parameters": named * 2}),
        ("were not named", {"named_parameters": named[1:]}),
        ("op != Average", {"op": hvd.Sum, "gradient_predivide_factor": 2}),
        ("backward_passes_per_step", {"backward_passes_per_step": 0}),
        ("groups should be", {"groups": -1}),
        ("not a registered process set", {"process_set": hvd.ProcessSet([0])}),
    ]:
        with pytest.raises(ValueError, match=message):
            hvd.DistributedOptimizer(optimizer, **options)
    assert type(optimizer) is torch.optim.SGD


def test_small_and_large_gradients_of_several_dtypes_and_layouts_share_a_bucket(hvd):
    forms = [((), torch.float32), ((0, 3), torch.float32), ((3, 5), torch.float64)]
    forms += [((200, 150), torch.float32), ((2, 3), torch.float16), ((5, 3), torch.float32)]
    weights = [nn.Parameter(torch.zeros(shape[::-1], dtype=dtype).t()) for shape, dtype in forms]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, lr=0), op=hvd.Sum)
    for step in range(4):
        slopes = [(torch.arange(w.numel()) % 7 + step).view(w.shape).to(w.dtype) for w in weights]
        used = weights[: len(weights) - (step == 2)]
        optimizer.zero_grad()
        sum((w * slope).sum() * (hvd.rank() + 1) for w, slope in zip(used, slopes)).backward()
        optimizer.step()
        for weight, slope in zip(used, slopes):
            assert torch.equal(weight.grad, slope * total(hvd))
