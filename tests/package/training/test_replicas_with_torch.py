"""The replica check must speak when the replicas differ, and only then."""

import functools

import pytest
import torch

from harness.inputs import process_sets
from harness.replicas import checking
from harness.torch_training import loss_on, make_model, momentum_sgd, plain_sgd, train, twins

pytestmark = [pytest.mark.usefixtures("overlap"), pytest.mark.min_ranks(2)]


def nudged(hvd, **options):
    """A job in which one value differs on rank 1, by little."""
    (model, optimizer, ranks), _ = twins(hvd, **options)
    model[2].weight.data[1, 3] += 1e-9 * (hvd.rank() == 1)
    return model, optimizer, ranks


def others(hvd):
    return "rank 0" if hvd.size() == 2 else "ranks 0, 2"


def test_the_default_is_one_warning_that_names_the_parameter_and_the_sides(hvd):
    model = make_model()
    name = f"layer {hvd.broadcast_object(id(model))}"
    named = [(f"{name}.{key}", parameter) for key, parameter in model.named_parameters()]
    with checking("") as messages:
        optimizer = hvd.DistributedOptimizer(momentum_sgd(model.parameters()), named)
        model[2].weight.data[1, 3] += 1e-9 * (hvd.rank() == 1)
        train(model, optimizer, [hvd.rank()], range(2))
        early = len(messages)
        train(model, optimizer, [hvd.rank()], range(20))
    assert early == len(messages) == (hvd.rank() == 0)
    for message in messages:
        assert f"'{name}.2.weight' has one value on {others(hvd)} and another on rank 1." in message
        assert "differs by up to 1e-09" in message
        assert "broadcast" in message and "scheduler" in message and "step()" in message


@pytest.mark.parametrize("compression", ["none", "fp16"])
def test_under_error_every_rank_raises_before_a_weight_moves(hvd, compression):
    with checking("error"):
        model, optimizer, ranks = nudged(hvd, compression=getattr(hvd.Compression, compression))
    train(model, optimizer, ranks, [0])
    before = model[0].weight.clone()
    with pytest.raises(hvd.HorovodInternalError, match=r"replicas differ: parameter '2\.weight'"):
        train(model, optimizer, ranks, [1])
    assert torch.equal(model[0].weight, before)


@pytest.mark.parametrize("everywhere", [True, False])
def test_off_on_any_rank_is_off(hvd, everywhere):
    with checking("off" if everywhere or hvd.rank() else "error") as messages:
        train(*nudged(hvd), range(6))
    assert not messages


def test_a_bad_setting_is_refused(hvd):
    with checking("yes"), pytest.raises(ValueError, match="one of warn, error, off, not 'yes'"):
        twins(hvd)


def test_a_learning_rate_that_changes_on_one_rank_late_in_the_run(hvd):
    with checking("error"):
        (model, optimizer, ranks), _ = twins(hvd)
    train(model, optimizer, ranks, range(40))
    if hvd.rank() == 1:
        optimizer.param_groups[0]["lr"] /= 2
    sides = f"the learning rate has one value on {others(hvd)} and another on rank 1"
    with pytest.raises(hvd.HorovodInternalError, match=sides):
        train(model, optimizer, ranks, range(65))


class SharpnessAware(torch.optim.Optimizer):
    """Like SAM, it moves weights in a method of its own, and nobody calls its `step`."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def move(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= 0.1 * parameter.grad


@pytest.mark.parametrize("cleared_by", ["optimizer", "model"])
def test_an_optimizer_that_bypasses_step(hvd, cleared_by):
    with checking("error"):
        (model, optimizer, ranks), _ = twins(hvd, SharpnessAware)
    with pytest.raises(hvd.HorovodInternalError, match=r"replicas differ.*bypasses step\(\)"):
        for step in range(3):
            loss_on(model, ranks, step).backward()
            optimizer.move()
            (optimizer if cleared_by == "optimizer" else model).zero_grad()
    optimizer.zero_grad()  # completes what the last pass has started


@pytest.mark.parametrize("broadcast", [True, False])
def test_after_an_uneven_join_a_broadcast_is_needed(hvd, broadcast):
    with checking("error"):
        (model, optimizer, ranks), _ = twins(hvd)
    train(model, optimizer, ranks, range(13 + hvd.rank()))
    last = hvd.join()
    if broadcast:
        hvd.broadcast_parameters(model.state_dict(), last)
        hvd.broadcast_optimizer_state(optimizer, last)
        train(model, optimizer, ranks, range(40))
    else:
        with pytest.raises(hvd.HorovodInternalError, match="replicas differ"):
            train(model, optimizer, ranks, range(2))


def test_a_broadcast_after_the_first_batch_is_in_time(hvd):
    with checking("error") as messages:
        model, optimizer, ranks = nudged(hvd)
        for step in range(5):  # several reductions make one batch
            loss_on(model, ranks, step).backward()
            optimizer.synchronize()
        with optimizer.skip_synchronize():
            optimizer.step()
        hvd.broadcast_parameters(model.state_dict(), 0)
        hvd.broadcast_optimizer_state(optimizer, 0)
        train(model, optimizer, ranks, range(20))
    assert not messages


def test_frozen_parameters_may_differ(hvd):
    def make():
        model = make_model()
        model[0].bias.requires_grad_(False).fill_(hvd.rank())
        return model

    with checking("error") as messages:
        train(*twins(hvd, make=make)[0], range(5))
    assert not messages


@pytest.mark.min_ranks(3)
def test_only_the_members_of_a_process_set_are_compared(hvd):
    with checking("error"), process_sets(hvd, [1, 2]) as (subset,):
        train(*twins(hvd, process_set=subset)[0], range(5))
        if subset.included():
            with pytest.raises(hvd.HorovodInternalError, match="on rank 1 and another on rank 2"):
                train(*nudged(hvd, process_set=subset))


@pytest.mark.native
def test_adasum_compares_weights_and_not_learning_rates(hvd):
    with checking("error"):
        make = functools.partial(torch.optim.SGD, lr=0.1 / (1 + hvd.rank()))
        train(*twins(hvd, make, op=hvd.Adasum)[0], range(5))
        with pytest.raises(hvd.HorovodInternalError, match=r"'2\.weight'"):
            train(*nudged(hvd, op=hvd.Adasum))


def nudge_by_rounding(model):
    for parameter in model.parameters():
        parameter.data = torch.nextafter(parameter.data, torch.ones_like(parameter))


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.native)]
)
def test_rounding_is_no_alarm_and_does_not_hide_a_later_drift(hvd, dtype):
    with checking("error"):
        (model, optimizer, ranks), _ = twins(hvd, plain_sgd, lambda: make_model().to(dtype))
    optimizer.param_groups[0]["lr"] *= 1 + 1e-7 * hvd.rank()
    for step in range(4):
        train(model, optimizer, ranks, [step])
        if hvd.rank() == 1:
            nudge_by_rounding(model)
    assert len(set(hvd.allgather_object(str(model[0].weight.tolist())))) > 1
    model[2].weight.data[1, 3] += 0.5 * (hvd.rank() == 1)
    size = r"Parameter '2\.weight' differs by up to 0\.(49|5|51), in values of up to 0\.\d+\."
    with pytest.raises(hvd.HorovodInternalError, match=size):
        train(model, optimizer, ranks, range(10))


def test_a_nan_on_one_rank_is_a_drift_and_on_all_ranks_none(hvd):
    def make():
        model = make_model()
        model[2].spare = torch.nn.Parameter(torch.tensor([torch.nan, 1 + 2e-7 * hvd.rank()]))
        return model

    with checking("error"):
        (model, optimizer, ranks), _ = twins(hvd, make=make)
    train(model, optimizer, ranks)
    model[2].spare.data[1] = torch.nan if hvd.rank() else 1
    with pytest.raises(hvd.HorovodInternalError, match="spare' differs by up to inf"):
        train(model, optimizer, ranks, range(10))
