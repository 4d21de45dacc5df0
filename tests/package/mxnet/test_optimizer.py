"""Gluon and Module on N ranks, against one process on the combined batch."""

import pickle

import mxnet as mx
import numpy as np
import pytest

from harness.examples import run_example
from harness.gluon import values, weight_of
from harness.inputs import process_sets, total
from harness.programs import TESTS

SGD = {"learning_rate": 0.1, "momentum": 0.9}


def batch(ranks, step):
    rows = np.concatenate([np.random.default_rng([r, step]).normal(size=(3, 18)) for r in ranks])
    return mx.nd.array(rows[:, :16].reshape(-1, 1, 4, 4)), mx.nd.array(rows[:, 16:])


def make_net(seed):
    net = mx.gluon.nn.HybridSequential(prefix="net")
    with net.name_scope():
        net.add(mx.gluon.nn.Conv2D(3, 2, activation="tanh"), mx.gluon.nn.Dense(2))
    mx.random.seed(seed)
    net.initialize(mx.init.Xavier())  # deferred, as the sizes of the inputs are not given
    return net


def train(net, trainer, ranks):
    for step in range(3):
        inputs, targets = batch(ranks, step)
        with mx.autograd.record():
            loss = mx.gluon.loss.L2Loss()(net(inputs), targets)
        loss.backward()
        trainer.step(len(inputs))
    return [parameter.data().asnumpy() for parameter in net.collect_params().values()]


@pytest.mark.parametrize("case", ["plain", "options", "fp16"])
def test_gluon_with_deferred_initialisation_equals_one_process(hvd, case):
    options = {
        "options": {"num_groups": 2, "gradient_predivide_factor": 2.0, "prefix": "other"},
        "fp16": {"compression": hvd.Compression.fp16},
    }.get(case, {})
    net = make_net(seed=hvd.rank())
    hvd.broadcast_parameters(net.collect_params(), root_rank=0)
    trainer = hvd.DistributedTrainer(net.collect_params(), "sgd", SGD, **options)
    weights = train(net, trainer, [hvd.rank()])
    reference = make_net(seed=0)
    trainer = mx.gluon.Trainer(reference.collect_params(), "sgd", SGD)
    for ours, expected in zip(weights, train(reference, trainer, range(hvd.size()))):
        np.testing.assert_allclose(ours, expected, atol=1e-3 if case == "fp16" else 1e-6)


def test_module_equals_one_process(hvd):
    def fit(wrap, ranks, seed):
        inputs, targets = batch(ranks, 0)
        dense = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2, name="dense")
        module = mx.mod.Module(mx.sym.LinearRegressionOutput(dense, mx.sym.var("softmax_label")))
        batches = mx.io.NDArrayIter(inputs, targets, len(inputs))
        module.bind(batches.provide_data, batches.provide_label)
        mx.random.seed(seed)
        module.init_params(mx.init.Xavier())
        weights, others = module.get_params()
        hvd.broadcast_parameters(weights, root_rank=0)
        module.set_params(weights, others)
        optimizer = wrap(mx.optimizer.SGD(rescale_grad=1 / len(inputs), **SGD))
        module.fit(batches, eval_metric="mse", kvstore=None, optimizer=optimizer, num_epoch=3)
        assert pickle.loads(pickle.dumps(optimizer)).num_update == 3
        return module.get_params()[0]["dense_weight"].asnumpy()

    ours = fit(hvd.DistributedOptimizer, [hvd.rank()], hvd.rank())
    np.testing.assert_allclose(ours, fit(lambda o: o, range(hvd.size()), 0), atol=1e-6)


def test_the_digits_example(hvd):
    run_example(hvd, "mxnet_digits.py")


def backward(weights, slope):
    with mx.autograd.record():
        losses = [weight.data() * slope for weight in weights]
    if losses:
        mx.autograd.backward(losses)


def trainer_of(hvd, kind, weights, optimizer):
    if kind == "optimizer":
        return mx.gluon.Trainer(weights, hvd.DistributedOptimizer(optimizer))
    return hvd.DistributedTrainer(weights, optimizer)


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("file", ["optimizer.states", "trainer.states"])
@pytest.mark.parametrize("kind", ["trainer", "optimizer"])
def test_stored_states_go_on_in_either_kind_of_trainer(hvd, version, file, kind):
    """They hold a velocity of -0.5, and SGD with a rate and a momentum of 0.5."""
    weights = [weight_of()]
    trainer = trainer_of(hvd, kind, weights, mx.optimizer.SGD())
    trainer.load_states(str(TESTS / "stored" / version / "mxnet" / file))
    backward(weights, hvd.rank() + 1)
    trainer.step(1)
    assert values(weights) == pytest.approx([-0.25 - 0.5 * total(hvd) / hvd.size()])


def test_a_stored_optimizer_reduces_by_itself(hvd):
    updater, array = mx.optimizer.get_updater(mx.optimizer.SGD()), mx.nd.zeros(1)
    updater.set_states((TESTS / "stored/v1/mxnet/optimizer.states").read_bytes())
    updater(0, mx.nd.full(1, hvd.rank() + 1), array)
    assert array.asscalar() == pytest.approx(-0.25 - 0.5 * total(hvd) / hvd.size())


def unpickled(data):
    """MXNet's own pickles leave a parameter cut off from its gradient."""
    weight, trainer = pickle.loads(data)
    mx.autograd.mark_variables(weight.list_data(), weight.list_grad())
    return [weight], trainer


def test_a_stored_trainer(hvd):
    """It is of one rank, and does not say so. So it takes the size of the whole batch."""
    weights, trainer = unpickled((TESTS / "stored/v2/mxnet/trainer.pickle").read_bytes())
    backward(weights, hvd.rank() + 1)
    trainer.step(hvd.size())
    assert values(weights) == pytest.approx([-0.75 - 0.5 * total(hvd) / hvd.size()])


@pytest.mark.parametrize("kind", ["trainer", "optimizer"])
def test_a_pickled_trainer_still_averages(hvd, kind):
    weight = weight_of()
    trainer = trainer_of(hvd, kind, [weight], mx.optimizer.SGD(learning_rate=1))
    weights, trainer = unpickled(pickle.dumps((weight, trainer)))
    backward(weights[: hvd.rank() == 0], 3)
    trainer.step(1, ignore_stale_grad=True)
    assert values(weights) == pytest.approx([-3 / hvd.size()])


@pytest.mark.parametrize("kind", ["trainer", "two calls", "optimizer"])
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_parameter_that_only_some_ranks_use(hvd, kind, optimizer):
    def chosen(weights, rank, step):
        """In step 2 the last weight is unused, and in step 3 only rank 0 has a backward pass."""
        uses = [[0, 1, 2], [0, 1 + rank % 2], [0] + [1] * rank, [1] * (rank == 0), [0, 1, 2]]
        return [weights[index] for index in sorted(set(uses[step]))]

    ours, expected = ([weight_of(name, 1) for name in "abc"] for _ in range(2))
    options = {"learning_rate": 0.1, "wd": 0.1}
    trainer = trainer_of(hvd, kind, ours, mx.optimizer.create(optimizer, **options))
    alone = mx.gluon.Trainer(expected, optimizer, options)
    for step in range(5):
        backward(chosen(ours, hvd.rank(), step), hvd.rank() + 1 + step)
        if kind == "two calls":
            trainer.allreduce_grads()
        (trainer.update if kind == "two calls" else trainer.step)(1, ignore_stale_grad=True)
        with mx.autograd.record():
            ranks = range(hvd.size())
            loss = sum(w.data() * (r + 1 + step) for r in ranks for w in chosen(expected, r, step))
        loss.backward()
        alone.step(hvd.size(), ignore_stale_grad=True)
    assert values(ours) == pytest.approx(values(expected), rel=1e-5)


def test_gradients_that_are_set_by_hand_are_summed(hvd):
    weight = weight_of()
    weight.grad()[:] = hvd.rank() + 1
    hvd.DistributedTrainer([weight], "sgd").allreduce_grads()
    assert weight.grad().asscalar() == total(hvd)


@pytest.mark.min_ranks(2)
def test_a_trainer_unwraps_an_optimizer_unless_that_loses_its_process_set(hvd):
    with process_sets(hvd, [0]) as (subset,):
        wrapped = hvd.DistributedOptimizer(mx.optimizer.SGD(), process_set=subset)
        with pytest.raises(ValueError, match="Give process_set"):
            hvd.DistributedTrainer([weight_of()], wrapped)
        with pytest.warns(UserWarning, match="unwrapped"):
            trainer = hvd.DistributedTrainer(weights := [weight_of()], wrapped, process_set=subset)
        backward(weights, hvd.rank() + 1)
        trainer.step(1)
        assert values(weights) == pytest.approx([-0.01 * (hvd.rank() + 1)])


def test_the_wrapped_optimizers_own_methods_are_used(hvd):
    class Halving(mx.optimizer.SGD):
        def set_learning_rate(self, lr):
            self.lr = lr / 2

    optimizer = hvd.DistributedOptimizer(Halving())
    optimizer.set_learning_rate(3)
    assert optimizer.learning_rate == 1.5


@pytest.mark.native
def test_unused_parameters_and_refused_gradients_in_the_numpy_interface(hvd):
    with mx.util.np_shape(True), mx.util.np_array(True):
        weight = mx.gluon.Parameter("weight", shape=(1,))
        weight.initialize("zeros")
        trainer = hvd.DistributedTrainer([weight], "sgd", {"learning_rate": 1})
        for step in range(2):
            backward([weight][: hvd.rank() == step], hvd.size())
            trainer.step(1, ignore_stale_grad=True)
        assert weight.data().item() == pytest.approx(-min(2, hvd.size()))
        with mx.autograd.record():
            loss = hvd.allreduce(weight.data()) * weight.data()
        assert isinstance(loss, mx.np.ndarray)
        with pytest.raises(mx.MXNetError, match="no gradient in MXNet"):
            loss.backward()
            weight.grad().item()
    mx.nd.waitall()
