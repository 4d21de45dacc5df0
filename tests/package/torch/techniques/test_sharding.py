"""`shard_state`, against one process with a plain optimizer and the batches of all ranks."""

import copy
import math
import pickle
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

from harness.durable import command
from harness.programs import HVDRUN
from harness.scalers import needs_a_scaler
from harness.torch_training import (
    assert_same_weights,
    loss_on,
    make_model,
    momentum_sgd,
    train,
    twins,
)

adam = partial(optim.AdamW, lr=0.05)


class Trusting(optim.Optimizer):
    """As LARS, it scales each parameter's step by norms, so it needs that parameter whole."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def scale(self, parameter):
        return parameter.norm() / parameter.grad.norm()

    def velocity(self, parameter):
        return self.state[parameter].setdefault("velocity", torch.zeros_like(parameter))

    @torch.no_grad()
    def step(self, closure=None):
        if closure:
            torch.enable_grad()(closure)()
        for group in self.param_groups:
            for p in group["params"]:
                p -= group["lr"] * self.velocity(p).mul_(0.9).add_(p.grad * self.scale(p))


class Clipping(Trusting):
    def scale(self, parameter):
        norms = [p.grad.norm() for group in self.param_groups for p in group["params"]]
        return min(1, 5 / torch.stack(norms).norm())


class Noisy(optim.SGD):
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            p.grad += torch.randn_like(p)
        super().step()


class Tuned(optim.Adam):
    def __init__(self, parameters):
        super().__init__(parameters, 0.05, amsgrad=True)


KINDS = {"elements": adam, "parameters": Trusting}  # by what is dealt out
either_kind = pytest.mark.parametrize("dealt", KINDS)


def sharded_twins(hvd, make_optimizer=adam, make=make_model, **options):
    return twins(hvd, make_optimizer, make, shard_state=True, **options)


def whole_state(hvd, optimizer):
    optimizer.consolidate_state_dict()
    return hvd.broadcast_object(None if hvd.rank() else optimizer.state_dict())


def state_bytes(optimizer):
    return sum(value.nbytes for each in optimizer.state.values() for value in each.values())


@pytest.mark.usefixtures("overlap")
def test_the_weights_and_the_state_equal_those_of_any_separable_optimizer(hvd):
    kinds = [each for each in vars(optim).values() if isinstance(each, type)]
    # The last two need gradients or parameters of their own kind.
    others = ("Optimizer", "LBFGS", "SparseAdam", "Muon")
    kinds = [partial(each, lr=0.05) for each in kinds if each.__name__ not in others]
    assert len(kinds) >= 11
    for kind in [*kinds, momentum_sgd, Tuned, Trusting, partial(adam, foreach=True)]:
        ours, reference = sharded_twins(hvd, kind, groups=2)
        train(*ours), train(*reference)
        assert_same_weights(ours, reference)
        assert_close(whole_state(hvd, ours[1])["state"], reference[1].state_dict()["state"])


def test_each_rank_has_its_share_of_the_state_even_of_one_large_parameter(hvd):
    def make():
        return nn.Sequential(nn.Linear(4, 2000), nn.Linear(2000, 2, bias=False)).double()

    ours, reference = sharded_twins(hvd, make=make)
    train(*ours), train(*reference)
    assert state_bytes(ours[1]) < 1.01 * state_bytes(reference[1]) / hvd.size()


class Odd(nn.Module):
    """Two dtypes and layouts, a number, and parameters that are frozen or only sometimes used."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.convolution = nn.Conv2d(3, 4, 2).to(torch.float64, memory_format=torch.channels_last)
        self.second = nn.Conv2d(4, 2, 2).to(torch.float64, memory_format=torch.channels_last)
        self.table = nn.Embedding(9, 2, sparse=True)
        self.number, self.rare, self.frozen, self.unused = (
            nn.Parameter(torch.randn(shape).double()) for shape in [(), 7, 3, 5]
        )
        self.frozen.requires_grad = False

    def forward(self, rank, step):
        image = torch.randn(1, 3, 3, 3, generator=torch.Generator().manual_seed(9 * step + rank))
        loss = self.second(self.convolution(image.double())).square().sum() * self.number
        loss = loss + self.table(torch.tensor(rank + step)).square().sum() + self.frozen.sum()
        return loss + self.rare.square().sum() if (rank, step) == (0, 1) else loss


@pytest.mark.usefixtures("overlap")
@pytest.mark.parametrize("set_to_none", [True, False])
def test_odd_parameters_and_gradients_that_some_ranks_lack(hvd, set_to_none):
    def sgd(parameters):
        table, *rest = sorted(parameters, key=lambda p: p.dtype != torch.float32)
        return optim.SGD([{"params": [table]}, {"params": rest, "momentum": 0.9}], 0.05)

    pairs = sharded_twins(hvd, sgd, Odd)
    for model, optimizer, ranks in pairs:
        for step in range(4):
            model.frozen.requires_grad = step >= 2
            optimizer.zero_grad(set_to_none)
            (sum(model(rank, step) for rank in ranks) / len(ranks)).backward()
            optimizer.step()
    assert_same_weights(*pairs, 1e-6)


def test_whole_parameters_keep_sparse_gradients(hvd):
    def make():
        torch.manual_seed(0)
        return nn.ModuleList(nn.Embedding(9, 2, sparse=True) for _ in range(3)).double()

    pairs = sharded_twins(hvd, lambda parameters: optim.SparseAdam(list(parameters), 0.1), make)
    for model, optimizer, ranks in pairs:
        for step in range(3):
            optimizer.zero_grad()
            sum(table(torch.tensor(ranks) + step).square().mean() for table in model).backward()
            optimizer.step()
    assert_same_weights(*pairs)
    assert len(pairs[0][1].state) <= math.ceil(3 / hvd.size())


@either_kind
@pytest.mark.parametrize("way", ["argument", "closure", "by hand"])
def test_clipping_with_a_scheduler_and_local_passes(hvd, dealt, way):
    kind = KINDS[dealt]
    limit = {} if way == "by hand" else {"clip_norm": 0.05}
    ours, reference = sharded_twins(hvd, kind, backward_passes_per_step=2, **limit)
    norms = []
    for model, optimizer, ranks in (ours, reference):

        def backward(step, model=model, optimizer=optimizer, ranks=ranks):
            optimizer.zero_grad()
            for each in (step, step + 9):
                loss_on(model, ranks, each).backward()

        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(3):
            if model is reference[0]:
                backward(step)
                norm = nn.utils.clip_grad_norm_(model.parameters(), 0.05)
                optimizer.step()
            elif way == "by hand":
                backward(step)
                optimizer.synchronize()
                norm = nn.utils.clip_grad_norm_(model.parameters(), 0.05)
                with optimizer.skip_synchronize():
                    optimizer.step()
            else:
                optimizer.step(partial(backward, step) if way == "closure" else backward(step))
                norm = optimizer.grad_norm
            scheduler.step()
        norms.append(norm)
    assert_close(*norms)
    assert_same_weights(ours, reference)


@needs_a_scaler
@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_in_one_rank_s_share_skips_the_step_on_all(hvd, fused):
    kind = partial(adam, fused=fused)
    pairs = sharded_twins(hvd, kind, lambda: make_model().float())
    for model, optimizer, ranks in pairs:
        scaler = torch.amp.GradScaler("cpu", 64)
        for step in range(4):
            optimizer.zero_grad()
            overflow = model[2].bias[0] * math.inf if step == 1 and 0 in ranks else 0
            scaler.scale(loss_on(model, ranks, step) + overflow).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 32
    assert_same_weights(*pairs, 1e-5)


@pytest.mark.native
def test_a_step_that_is_not_finite_is_skipped_on_all(hvd):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HVDBIND_CHECK_FINITE", "skip")
        ours, reference = sharded_twins(hvd)
        model, optimizer, ranks = ours
        overflow = model[2].bias[0] * math.inf if hvd.rank() == 0 else 0
        (loss_on(model, ranks, 0) + overflow).backward()
        optimizer.step()
        train(*ours), train(*reference)
    assert_same_weights(ours, reference)


def test_a_cast_and_a_group_that_is_added_later(hvd):
    def make():
        return make_model().float()

    def first_layer(parameters):
        return momentum_sgd(list(parameters)[:2])

    pairs = sharded_twins(hvd, first_layer, make, compression=hvd.Compression.fp16)
    for model, optimizer, ranks in pairs:
        train(model, optimizer, ranks)
        model.zero_grad()
        optimizer.add_param_group({"params": model[2].parameters()})
        train(model, optimizer, ranks)
    assert_same_weights(*pairs, 2e-3)


@either_kind
@pytest.mark.parametrize("loading", ["all", "root", "root before wrapping"])
def test_checkpoints_pass_between_it_and_a_plain_optimizer(hvd, dealt, loading):
    kind = KINDS[dealt]
    (model, optimizer, ranks), reference = sharded_twins(hvd, kind)
    train(*reference)
    model.load_state_dict(reference[0].state_dict())
    if loading == "root before wrapping":
        optimizer = kind(model.parameters())
    if loading == "all" or hvd.rank() == 0:
        optimizer.load_state_dict(copy.deepcopy(reference[1].state_dict()))
    if loading == "root before wrapping":
        hvd.DistributedOptimizer(optimizer, shard_state=True)
    if loading != "all":
        hvd.broadcast_optimizer_state(optimizer, 0)
    assert_close(optimizer.state_dict()["state"], reference[1].state_dict()["state"])
    train(model, optimizer, ranks)
    hvd.broadcast_optimizer_state(optimizer, 0)  # which has nothing to change
    train(model, optimizer, ranks, [3])
    saved = whole_state(hvd, optimizer)
    hvd.broadcast_optimizer_state(optimizer, 0)
    plain = kind((resumed := copy.deepcopy(model)).parameters())
    plain.load_state_dict(copy.deepcopy(saved))
    train(model, optimizer, ranks), train(resumed, plain, reference[2])
    train(*reference, [0, 1, 2, 3, 0, 1, 2])
    assert_same_weights([model], reference)
    assert_same_weights([resumed], reference)


@pytest.mark.min_ranks(2)
@either_kind
def test_a_part_of_the_state_never_passes_for_the_whole(hvd, dealt):
    kind = KINDS[dealt]
    ours, _ = sharded_twins(hvd, kind)
    optimizer = ours[1]
    for _ in range(2):
        train(*ours)
        if hvd.rank() == 0:
            with pytest.raises(RuntimeError, match=r"consolidate_state_dict\(\) on every rank"):
                optimizer.state_dict()
            for copying in (pickle.dumps, hvd.DistributedOptimizer):
                with pytest.raises(RuntimeError, match="only one rank's share"):
                    copying(optimizer)
        if kind is Trusting:
            with pytest.raises(RuntimeError, match=r"cannot run its velocity\(\)"):
                optimizer.velocity(ours[0][0].bias)
        optimizer.consolidate_state_dict()


@pytest.mark.min_ranks(2)
def test_a_checkpoint_that_only_one_rank_has_loaded_is_an_error(hvd):
    ours, reference = sharded_twins(hvd)
    train(*reference)
    if hvd.rank() == 0:
        ours[1].load_state_dict(reference[1].state_dict())
    own = "no state" if hvd.rank() else "the state of 4 parameters at step 3"
    with pytest.raises(hvd.HorovodInternalError, match=f"different states .* has {own}"):
        train(*ours)
    assert_same_weights(ours, [make_model()], 0)


@pytest.mark.native
@pytest.mark.min_ranks(2)
@pytest.mark.usefixtures("overlap")
def test_a_join_is_refused(hvd):
    ours, _ = sharded_twins(hvd)
    if hvd.rank():
        with pytest.raises(hvd.HorovodInternalError, match="cannot be combined with join"):
            train(*ours)
    hvd.join()


def test_what_it_cannot_serve_is_refused_by_name(hvd):
    class Holder:
        def __init__(self, parameters):
            self.inner = adam(parameters)
            self.param_groups = self.inner.param_groups

        def step(self): ...

        def zero_grad(self): ...

    def hooked(parameters):
        (optimizer := adam(parameters)).register_step_post_hook(lambda *_: None)
        return optimizer

    drawn = torch.random.get_rng_state()
    for kind, options, cause in [
        (optim.LBFGS, {}, "LBFGS searches"),
        (Clipping, {}, "Clipping stepped a parameter differently"),
        (partial(Noisy, lr=0.1), {}, "Noisy stepped a parameter differently"),
        (Holder, {}, "Holder is a wrapper"),
        (hooked, {}, "step hooks"),
        (adam, {"op": hvd.Adasum}, "Adasum"),
        (adam, {"compression": hvd.Compression.powersgd()}, "powersgd"),
        (adam, {"process_set": hvd.ProcessSet([0])}, "no process_set"),
    ]:
        with pytest.raises(ValueError, match=cause):
            hvd.DistributedOptimizer(
                kind([nn.Parameter(torch.ones(3))]), shard_state=True, **options
            )
    assert torch.equal(drawn, torch.random.get_rng_state())
    with pytest.raises(ValueError, match="some are lazy"):
        sharded_twins(hvd, make=lambda: nn.LazyLinear(2))


@either_kind
def test_a_rollback_in_memory(hvd, dealt):
    kind = KINDS[dealt]
    ours, reference = sharded_twins(hvd, kind)
    state = hvd.elastic.TorchState(*ours[:2])
    state.sync()
    for step in range(3):
        for _ in range(2):
            train(*ours, [7])
            ours[1].param_groups[0]["lr"] = 5
            state.restore()
        train(*ours, [step])
        state.commit()
    train(*reference)
    assert_same_weights(ours, reference)


@pytest.mark.engines("shm")
def test_shares_from_before_a_new_init_are_refused_until_a_checkpoint_is_broadcast(programs):
    programs.job(
        2,
        """
        import hvdbind.torch as hvd
        from harness.lazily import pytest
        from harness.torch_training import assert_same_weights, train, twins

        hvd.init()
        ours, reference = twins(hvd, shard_state=True)
        train(*ours)
        ours[1].consolidate_state_dict()
        hvd.shutdown(), hvd.init()
        with pytest.raises(RuntimeError, match="sharded before the job was formed anew"):
            train(*ours)
        hvd.broadcast_optimizer_state(ours[1], 0)
        train(*ours), train(*reference), train(*reference)
        assert_same_weights(ours, reference)
        """,
    )


PROGRAM = """
    import glob, os, time, torch, hvdbind.torch as hvd
    from harness.durable import end_if_due
    from harness.elastic import die_if_due
    from harness.sharding import adam, in_one_process, take_step
    from harness.torch_training import make_model

    hvd.init()
    kinds = [adam, lambda parameters: torch.optim.Adafactor(parameters, 0.1)]
    models = [make_model() for _ in kinds]
    optimizers = [
        hvd.DistributedOptimizer(kind(model.parameters()), shard_state="PLAIN" not in os.environ)
        for kind, model in zip(kinds, models)
    ]

    @hvd.elastic.run
    def train(state):
        print("from step", state.step, "on", hvd.size(), flush=True)
        while state.step < 6:
            while "DEATHS" in os.environ and state.step == 2 and hvd.size() == 2:
                if len(glob.glob("state/commit-000000001*")) == 3:
                    die_if_due(2)
                    break
            for model, optimizer in zip(models, optimizers):
                take_step(model, optimizer, state.step, (hvd.rank(), hvd.size()))
            state.step += 1
            end_if_due(state.step)
            state.commit()

    train(hvd.elastic.TorchState(models=models, optimizers=optimizers, step=0))
    for kind, model in zip(kinds, models):
        torch.testing.assert_close(model.state_dict(), in_one_process(kind, 6))
    print("as one process")
    """


@pytest.mark.slow
@pytest.mark.engines("shm")
def test_it_resumes_from_disk_at_any_size(programs):
    for size, end in [(3, "1"), (1, "2"), (2, "4")]:
        programs.run(command(programs, size, source=PROGRAM), 143, TERM_AT=end)
    plain = programs.run(command(programs, 1, source=PROGRAM), None, PLAIN="1")
    assert "is Adam with shard_state there, and Adam here" in plain.stderr
    printed = programs.run(command(programs, 3, source=PROGRAM)).stdout
    assert "from step 4 on 3" in printed and printed.count("as one process") == 3


@pytest.mark.slow
@pytest.mark.engines("shm")
@pytest.mark.preloaded(None)  # since a worker starts its own command again
def test_an_elastic_job_goes_on_from_disk_after_a_death(programs):
    start = command(programs, 2, "--min-np", "1", source=PROGRAM)
    printed = programs.run(start, DEATHS="0@2").stdout
    assert "from step 1 on 1" in printed and "as one process" in printed


@pytest.mark.engines("shm")
def test_an_elastic_job_is_refused_without_a_folder(programs):
    start = [*HVDRUN, "-np", "1", "--min-np", "1", *programs.script(PROGRAM)]
    assert "Give hvdrun --state-dir" in programs.run(start, None).stderr
