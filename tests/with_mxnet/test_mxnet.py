"""MXNet's dependency engine, Gluon and Module."""

import copy
import pickle
import random
from unittest import mock

import mxnet as mx
import numpy as np
import pytest

from harness.examples import run_example
from harness.inputs import process_sets, total
from harness.programs import TESTS

SGD = {"learning_rate": 0.1, "momentum": 0.9}


def batch(ranks, step):
    rows = np.concatenate([np.random.default_rng([r, step]).normal(size=(3, 18)) for r in ranks])
    return mx.nd.array(rows[:, :16].reshape(-1, 1, 4, 4)), mx.nd.array(rows[:, 16:])


def test_a_name_is_free_after_any_way_of_waiting_for_its_op(hvd, fw):
    def start(form=hvd.allreduce_async):
        own = mx.nd.full(2, hvd.rank() + 1.0)
        handles.append(form(own, name="again", op=hvd.Sum))
        return own

    handles = []
    start()
    mx.nd.waitall()
    start(hvd.allreduce_async_).asnumpy()
    start()
    while not hvd.poll(handles[-1]):
        pass
    if hvd.engine_name() != "horovod":  # which refuses two ops under one name
        hvd.allreduce(start(), name="again").asnumpy()
    start()
    for handle in handles:
        fw.check(hvd.synchronize(handle), [total(hvd)] * 2)


def test_ops_do_not_block_so_ranks_may_issue_them_in_any_order(hvd, fw):
    arrays = [mx.nd.full(5, number * (hvd.rank() + 1)) for number in range(50)]
    for number in random.Random(hvd.rank()).sample(range(50), 50):
        hvd.allreduce_(arrays[number], name=f"any{number}", op=hvd.Sum, priority=-number)
    fw.check(mx.nd.stack(*arrays)[:, 0], np.arange(50) * total(hvd))


def test_earlier_readers_see_the_old_values_and_later_ones_the_new(hvd, fw):
    array, slow = mx.nd.full((300, 300), hvd.rank() + 1), mx.nd.eye(300)
    for _ in range(20):
        slow = mx.nd.dot(slow, slow)
    before = mx.nd.dot(slow, array)
    hvd.allreduce_(array, op=hvd.Sum)
    after = array * 1
    fw.check(before, np.full((300, 300), hvd.rank() + 1))
    fw.check(after, np.full((300, 300), total(hvd)))


@pytest.mark.native
def test_ops_under_one_name_keep_the_programs_order(hvd, fw):
    arrays = [mx.nd.eye(200) * factor * (hvd.rank() + 1) for factor in (1, 10)]
    for _ in range(20):  # a different one comes late on each rank
        arrays[hvd.rank() % 2] = mx.nd.dot(arrays[hvd.rank() % 2], mx.nd.eye(200))
    first, second = (hvd.allreduce(array, name="reused", op=hvd.Sum) for array in arrays)
    fw.check(mx.nd.stack(first[0, 0], second[0, 0]).reshape(-1), [total(hvd), 10 * total(hvd)])


@pytest.mark.native
def test_a_rank_that_brings_no_array_gets_the_kind_that_its_program_uses(hvd, fw):
    with mx.util.np_array(True):
        whole = mx.np.arange(hvd.size()) if hvd.rank() == 0 else None
        share = hvd.scatter(whole, 0)
    assert isinstance(share, mx.np.ndarray)
    fw.check(share, [hvd.rank()])


@pytest.mark.min_ranks(2)
def test_a_failure_is_raised_when_a_result_is_read(hvd, fw):
    derived = hvd.allreduce(mx.nd.ones(hvd.rank() + 1), name="uneven") * 2
    with pytest.raises(mx.MXNetError, match="Mismatched"):
        derived.asnumpy()
    fw.check(hvd.allreduce(mx.nd.ones(1), name="uneven", op=hvd.Sum), [hvd.size()])


@pytest.mark.native
@pytest.mark.min_ranks(2)
def test_an_input_that_failed_on_one_rank_fails_the_op_on_all(hvd):
    array = mx.nd.random.normal(0, 1 if hvd.rank() else -1, 3)
    with pytest.raises(mx.MXNetError, match="failed on rank 0" if hvd.rank() else "scale"):
        hvd.allreduce(array, name="tainted").asnumpy()


@pytest.mark.native
def test_arrays_in_a_layout_of_onednns_and_of_the_numpy_interface(hvd):
    convolution = mx.gluon.nn.Conv2D(32, 3)
    convolution.initialize(mx.init.One())
    output = convolution(mx.nd.arange(16 * 25).reshape(1, 16, 5, 5) * (hvd.rank() + 1))
    summed = hvd.allreduce(output, op=hvd.Sum)
    np.testing.assert_allclose(summed.asnumpy(), output.asnumpy() / (hvd.rank() + 1) * total(hvd))
    assert isinstance(hvd.allgather(mx.np.ones(2)), mx.np.ndarray)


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


@pytest.mark.native
def test_a_rank_that_exits_without_reading_still_does_its_part(programs):
    programs.job(
        2,
        """
        import time, mxnet as mx, hvdbind.mxnet as hvd
        hvd.init()
        time.sleep(hvd.rank())
        array = mx.nd.ones(100_000)
        for _ in range(3):
            hvd.allreduce_(array, op=hvd.Sum)
        assert hvd.rank() == 0 or array[0].asscalar() == 8
        """,
    )


def test_a_numpy_that_is_too_new_is_named_with_the_pin(programs):
    source = """
        import numpy
        numpy.__version__ = "1.26.0"
        del numpy.__getattr__  # which serves the old aliases
        import hvdbind.mxnet
        """
    ran = programs.python(source, status=1)
    assert "NumPy 1.26.0 is too new for MXNet" in ran.stderr and "'numpy<1.24'" in ran.stderr


def test_the_digits_example(hvd):
    run_example(hvd, "mxnet_digits.py")


@pytest.mark.parametrize("length", [4, 100_000])
def test_arrays_in_a_group_may_share_memory(hvd, fw, length):
    same, viewed = (mx.nd.full(2 * length, hvd.rank() + 1) for _ in range(2))
    hvd.grouped_allreduce_([same, same], op=hvd.Sum)
    parts = [viewed[:length], viewed[length:], viewed[1:-1]]
    hvd.synchronize(hvd.grouped_allreduce_async_(parts, op=hvd.Sum))
    for result in [same, viewed, *hvd.grouped_allreduce([same, same])]:
        fw.check(result, np.full(2 * length, total(hvd)), 1e-6)


@pytest.mark.native
def test_an_op_keeps_an_array_that_is_dropped_while_a_peer_is_late(hvd, fw):
    if hvd.rank():
        hvd.barrier()
    result = hvd.allreduce(mx.nd.full(1 << 20, hvd.rank() + 1), name="late", op=hvd.Sum)
    hvd.allreduce_(mx.nd.ones(1 << 20), name="dropped")
    others = mx.nd.stack(*(mx.nd.full(1 << 20, -1) for _ in range(4)))
    others.wait_to_read()
    if not hvd.rank():
        hvd.barrier()
    fw.check(result, np.full(1 << 20, total(hvd)))
    mx.nd.waitall()
    fw.check(others, np.full((4, 1 << 20), -1))


def test_a_bad_argument_is_an_mxnet_error_and_a_value_error(hvd):
    rows = mx.nd.ones(hvd.size())
    for call in [
        lambda: hvd.alltoall(rows, mx.nd.array([2] * hvd.size(), dtype="int32")),
        lambda: hvd.alltoall_async(rows, [1] * (hvd.size() + 1)),
        lambda: hvd.broadcast(rows, hvd.size()),
        lambda: hvd.reducescatter(rows, op=hvd.Adasum),
    ]:
        with pytest.raises(mx.MXNetError) as caught:
            call()
        assert isinstance(caught.value, ValueError)


@pytest.mark.native
@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_an_exception_in_a_callback_fails_the_op(hvd, fw, error):
    failing = mock.patch("hvdbind.mxnet.adapter.MXNet.address", side_effect=error("no room"))
    with failing, pytest.raises(mx.MXNetError, match="no room"):
        hvd.allreduce(mx.nd.ones(1)).asnumpy()
    mx.nd.waitall()
    fw.check(hvd.allreduce(mx.nd.ones(1), op=hvd.Sum), [hvd.size()])


def weight_of(name="weight", start=0, **options):
    weight = mx.gluon.Parameter(name, shape=(1,), **options)
    weight.initialize(mx.init.Constant(start))
    return weight


def backward(weights, slope):
    with mx.autograd.record():
        losses = [weight.data() * slope for weight in weights]
    if losses:
        mx.autograd.backward(losses)


def values(weights):
    return [weight.data().asscalar() for weight in weights]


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
@pytest.mark.parametrize("grad_req", ["write", "add", "null"])
def test_parameters_of_every_dtype_are_broadcast(hvd, grad_req):
    bfloat16 = np.dtype([("bfloat16", np.uint16)])
    dtypes = ["float16", "float32", "float64", "uint8", "int8", "int32", "int64", "bool", bfloat16]
    parameters = {}
    for number, dtype in enumerate(dtypes):
        parameter = weight_of(grad_req=grad_req if dtype != "bool" else "null")
        parameter.set_data(mx.nd.array([hvd.rank() == 0]))
        if dtype is bfloat16:
            parameter = mx.nd.amp_cast(parameter.data(), dtype)
        elif dtype == "bool":
            parameter = parameter.data().astype(dtype)
        else:
            parameter.cast(dtype)
        parameters[str(number)] = parameter
    hvd.broadcast_parameters(parameters)
    *arrays, flag, brain = parameters.values()
    assert values(arrays) == [1] * len(arrays) and flag.asnumpy().all()
    assert mx.nd.amp_cast(brain, "float32").asscalar() == 1


def test_a_deferred_broadcast_may_be_repeated_and_copied_while_the_root_has_loaded(hvd):
    def make(value):
        dense = mx.gluon.nn.Dense(1, use_bias=False, prefix="late")
        dense.initialize(mx.init.Constant(value))
        return dense

    ones, resumed, fresh = mx.nd.ones((1, 1)), make(hvd.rank() + 1), make(hvd.rank() + 5)
    if hvd.rank() == 0:
        resumed(ones)
    for _ in range(2):
        hvd.broadcast_parameters(resumed.collect_params())
    assert resumed(ones).asscalar() == 1
    hvd.broadcast_parameters(fresh.collect_params())
    twin = copy.deepcopy(fresh)
    assert [twin(ones).asscalar(), fresh(ones).asscalar()] == [5, 5]


COLLECTIVES = {
    "allreduce": lambda hvd, x: hvd.allreduce(x, compression=hvd.Compression.fp16),
    "grouped": lambda hvd, x: hvd.grouped_allreduce([x * 2, x])[1],
    "allgather": lambda hvd, x: hvd.allgather(x),
    "async": lambda hvd, x: hvd.synchronize(hvd.broadcast_async(x, 0)),
    "scatter": lambda hvd, x: hvd.scatter(mx.nd.tile(x, hvd.size()), 0),
}


@pytest.mark.parametrize(
    "collective", [*list(COLLECTIVES)[:-1], pytest.param("scatter", marks=pytest.mark.native)]
)
def test_a_gradient_through_a_collective_is_an_error_and_one_beside_it_is_none(hvd, collective):
    def gradient(use):
        weight = weight_of(start=2, grad_req="add")
        with mx.autograd.record():
            result = COLLECTIVES[collective](hvd, weight.data())
            loss = weight.data() * use(result).mean()
        loss.backward()
        return weight.grad().asscalar()

    assert gradient(lambda result: result.detach()) == 2
    assert gradient(lambda result: mx.nd.array(result.asnumpy())) == 2
    with pytest.raises(mx.MXNetError, match=r"no gradient in MXNet.*detach\(\)"):
        gradient(lambda result: result)
    mx.nd.waitall()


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


def test_a_collective_of_what_needs_no_gradient_may_scale_a_loss(hvd):
    weight, labels = weight_of(), mx.nd.ones(hvd.rank() + 1)
    with mx.autograd.record():
        loss = weight.data() * hvd.allreduce((labels > 0).sum(), op=hvd.Sum)
    loss.backward()
    assert weight.grad().asscalar() == total(hvd)
    mx.nd.waitall()
