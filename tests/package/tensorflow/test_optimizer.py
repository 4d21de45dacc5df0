"""Tapes and TF1 optimizers against one process on the combined batch."""

import importlib.util

import numpy as np
import pytest
import tensorflow as tf

from harness.examples import run_example
from harness.inputs import adasum, total

tf1 = tf.compat.v1
START = np.linspace(-1, 1, 8).reshape(4, 2)


def loss_on(weights, table, ranks, step):
    losses = []
    for rank in ranks:
        inputs = np.random.default_rng([rank, step]).normal(size=(3, 4))
        rows = tf.gather(table, [0, rank, rank])
        losses.append(tf.reduce_mean((tf.tanh(tf.matmul(inputs, weights)) - rows) ** 2))
    return tf.add_n(losses) / len(losses)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"groups": 2, "sparse_as_dense": True, "gradient_predivide_factor": 2.0}],
    ids=str,
)
def test_a_tape_gives_the_gradient_of_the_combined_batch(hvd, fw, traced, options):
    sources = {name: tf.Variable(START) for name in ["weights", "table", "unused"]}

    def gradients(wrap, ranks):
        with tf.GradientTape() as tape:
            loss = loss_on(sources["weights"], sources["table"], ranks, 0)
        return wrap(tape).gradient(loss, sources)

    def distributed():
        return gradients(lambda tape: hvd.DistributedGradientTape(tape, **options), [hvd.rank()])

    ours = (tf.function(distributed) if traced else distributed)()
    expected = gradients(lambda tape: tape, range(hvd.size()))
    assert ours["unused"] is None
    assert isinstance(ours["table"], tf.IndexedSlices) != bool(options)
    for name in ["weights", "table"]:
        fw.check(tf.convert_to_tensor(ours[name]), tf.convert_to_tensor(expected[name]), 1e-12)


@pytest.mark.min_ranks(2)
def test_gradients_that_only_some_ranks_have(hvd, fw):
    first, second = tf.Variable(1.0), tf.Variable(1.0)

    def gradients():
        with hvd.DistributedGradientTape(tf.GradientTape(), op=hvd.Sum) as tape:
            loss = 3 * second if hvd.rank() else 5 * first
        return tape.gradient(loss, [first, second])

    fw.check(tf.stack(gradients()), [5, 3 * (hvd.size() - 1)])
    with pytest.raises(tf.errors.InvalidArgumentError, match="which gradients are None"):
        tf.function(gradients)()


def test_eager_passes_may_differ_in_which_gradients_they_have(hvd, fw):
    weights, sgd = [tf.Variable(0.0) for _ in range(3)], tf1.train.GradientDescentOptimizer(1.0)
    optimizer = hvd.DistributedOptimizer(sgd, backward_passes_per_step=2, op=hvd.Sum)
    for used in (weights[0], weights[hvd.rank() == 0]):
        pairs = optimizer.compute_gradients(lambda used=used: used * (hvd.rank() + 1), weights)
        optimizer.apply_gradients(pairs)
    assert pairs[2][0] is None
    fw.check(tf.stack(weights), [1 - 2 * total(hvd), -1, 0])


@pytest.mark.parametrize("scale", [False, True])
def test_a_partial_tape_keeps_local_gradients(hvd, fw, scale):
    local, shared = tf.keras.layers.Dense(1, use_bias=False), tf.Variable(1.0)
    with tf.GradientTape() as tape:
        loss = local(tf.constant([[hvd.rank() + 1.0]])) + shared * hvd.rank()
    tape = hvd.PartialDistributedGradientTape(tape, local_layers=local, scale_local_gradients=scale)
    sources = [shared, *local.trainable_weights]
    [(_, kept)], [(_, averaged)] = tape.get_local_and_global_gradients(loss, sources)
    fw.check(kept, [[(hvd.rank() + 1) / (hvd.size() if scale else 1)]], 1e-6)
    fw.check(averaged, (hvd.size() - 1) / 2, 1e-6)


@pytest.mark.parametrize("traced", [False, True])
def test_clients_may_replace_a_tapes_gradient(hvd, fw, traced):
    """Merlin's distributed-embeddings has done so on the object, and earlier on its class."""
    weights = shared, table = [tf.Variable(1.0), tf.Variable(1.0)]

    def on_the_class(tape):
        def gradient(self, target, sources):
            first, second = super(type(self), self).gradient(target, sources)
            return [*self._allreduce_grads([first], sources[:1]), second / hvd.size()]

        type(tape).gradient = gradient

    def on_the_object(tape):
        tape.register_local_source(*[v for v in tape.watched_variables() if v is table])
        tape.earlier = tape.gradient
        tape.gradient = lambda *args: tape.earlier(*args, use_generic_names=True)

    def gradients(replace, slope):
        with tf.GradientTape(persistent=True) as plain:
            loss = (shared + table) * slope
        tape = hvd.DistributedGradientTape(plain)
        replace(tape)
        return [*tape.gradient(loss, weights), *plain.gradient(loss, weights)]

    own, mean = hvd.rank() + 1.0, total(hvd) / hvd.size()
    run = tf.function(gradients) if traced else gradients
    for replace, second in [(on_the_class, own), (on_the_object, own), (id, total(hvd))]:
        fw.check(
            tf.stack(run(replace, tf.constant(own))), [mean, second / hvd.size(), own, own], 1e-6
        )


@pytest.mark.native
def test_a_compiled_step_may_edit_a_tapes_sums_by_an_argument(hvd, fw):
    weight, sgd = tf.Variable(0.0), tf1.train.GradientDescentOptimizer(1.0)
    optimizer = hvd.DistributedOptimizer(sgd, op=hvd.Sum)

    @tf.function(jit_compile=hvd.rank() == 0)
    def step(slope, factor):
        with hvd.DistributedGradientTape(tf.GradientTape(), op=hvd.Sum) as tape:
            loss = weight * slope
        optimizer.apply_gradients([(tape.gradient(loss, weight) * factor, weight)])

    step(tf.constant(hvd.rank() + 1.0), tf.constant(2.0))
    fw.check(weight, -2 * total(hvd))


def test_a_tape_that_is_wrapped_twice_sums_once(hvd, fw):
    weight, tape = tf.Variable(1.0), tf.GradientTape()
    for _ in range(2):
        tape = hvd.DistributedGradientTape(tape, op=hvd.Sum)
    with tape:
        loss = weight * (hvd.rank() + 1)
    fw.check(tape.gradient(loss, weight), total(hvd))


@pytest.mark.min_ranks(2)
@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("op", ["Average", "Sum"])
def test_a_v1_optimizer_reduces_once_wherever_gradients_come_from(hvd, fw, op, passes):
    with tf.Graph().as_default(), tf1.Session() as session:
        slope, factor = tf1.placeholder(tf.float32, []), tf1.placeholder(tf.float32, [])
        options = {"op": getattr(hvd, op), "backward_passes_per_step": passes}

        def by_hand(_, weight):
            return hvd.allreduce(tf.gradients(weight * slope, weight)[0], op=options["op"])

        def from_a_tape(_, weight):
            with tf.GradientTape() as tape:
                loss = weight * slope
            return tape.gradient(loss, weight)

        def computed(optimizer, weight):
            return optimizer.compute_gradients(weight * slope, [weight])[0][0]

        def unreduced(_, weight):
            return tf.gradients(weight * slope, weight)[0]

        weights, steps = [], []
        for source in (by_hand, from_a_tape, computed, unreduced):
            optimizer = hvd.DistributedOptimizer(tf1.train.GradientDescentOptimizer(1.0), **options)
            weights.append(weight := tf1.Variable(0.0))
            steps.append(optimizer.apply_gradients([(source(optimizer, weight) * factor, weight)]))
        session.run(tf1.global_variables_initializer())
        feeds = {slope: hvd.rank() + 1, factor: 3}
        if op == "Sum":  # it may as well be a sum that each rank has edited in its own way
            with pytest.raises(tf.errors.InvalidArgumentError, match="let compute_gradients"):
                session.run(steps.pop(), feeds)
        for step in steps * passes:
            session.run(step, feeds)
        expected = -3 * passes * total(hvd) / (1 if op == "Sum" else hvd.size())
        fw.check(np.array(session.run(weights[: len(steps)])), [expected] * len(steps), 1e-6)


def train_v1(wrap, ranks, hooks=(), offset=0, passes=1):
    """Each step sees the same batch. Returns the weights and the global step."""
    with tf.Graph().as_default():
        weights = tf1.Variable(START + offset, name="weights")
        table, step = tf1.Variable(START + offset, name="table"), tf1.train.create_global_step()
        optimizer = wrap(tf1.train.MomentumOptimizer(0.1, 0.9))
        train = optimizer.minimize(loss_on(weights, table, ranks, 0), step)
        with tf1.train.MonitoredTrainingSession(hooks=list(hooks)) as session:
            for _ in range(3 * passes):
                session.run(train)
            return session.run(
                [tf1.get_default_graph().as_graph_element(v) for v in (weights, table, step)]
            )


def test_a_v1_optimizer_with_the_broadcast_hook(hvd, fw):
    hooks = [hvd.BroadcastGlobalVariablesHook(0)]
    weights, table, step = train_v1(hvd.DistributedOptimizer, [hvd.rank()], hooks, hvd.rank())
    expected = train_v1(lambda optimizer: optimizer, range(hvd.size()))
    fw.check(np.stack([weights, table]), expected[:2], 1e-12)
    assert step == 3


def test_a_v1_optimizer_with_local_passes(hvd, fw):
    def wrap(optimizer):
        options = {"average_aggregated_gradients": True, "sparse_as_dense": True}
        return hvd.DistributedOptimizer(optimizer, backward_passes_per_step=2, **options)

    weights, table, step = train_v1(wrap, [hvd.rank()], passes=2)
    expected = train_v1(lambda optimizer: optimizer, range(hvd.size()))
    fw.check(np.stack([weights, table]), expected[:2], 1e-12)
    assert step == 6


@pytest.mark.native
def test_v1_adasum_combines_the_ranks_steps(hvd, fw):
    def wrap(optimizer):
        return hvd.DistributedOptimizer(optimizer, op=hvd.Adasum, backward_passes_per_step=3)

    weights, _, _ = train_v1(wrap, [hvd.rank()])
    alone = [train_v1(lambda optimizer: optimizer, [rank])[0] for rank in range(hvd.size())]
    fw.check(weights, START + adasum([own - START for own in alone]), 1e-10)


@pytest.mark.native
def test_v1_adasum_keeps_the_passes_of_two_networks_apart(hvd, fw):
    weights, sgd = [tf.Variable(0.0), tf.Variable(50.0)], tf1.train.GradientDescentOptimizer(1.0)
    optimizer = hvd.DistributedOptimizer(sgd, op=hvd.Adasum, backward_passes_per_step=2)
    for weight in weights * 2:
        optimizer.apply_gradients([(tf.constant(hvd.rank() + 1.0), weight)])
    change = adasum([np.array([-2.0 * (rank + 1)]) for rank in range(hvd.size())])
    fw.check(tf.stack(weights), np.array([0, 50]) + change, 1e-6)


def test_broadcasting_variables_and_objects(hvd, fw):
    variables = [tf.Variable(hvd.rank()), tf.Variable(tf.fill([2 << 20], float(hvd.rank())))]
    hvd.broadcast_variables([*variables, tf.Variable(1.0)], hvd.size() - 1)
    assert all((variable.numpy() == hvd.size() - 1).all() for variable in variables)
    with pytest.raises(RuntimeError, match="broadcast_variables"):
        hvd.broadcast_global_variables(0)
    with tf.Graph().as_default(), tf1.Session() as session:
        assert hvd.broadcast_object_fn(0, session)({"rank": hvd.rank()}) == {"rank": 0}
        assert hvd.allgather_object(hvd.rank(), session) == list(range(hvd.size()))


def test_the_digits_example(hvd):
    run_example(hvd, "tensorflow_digits.py")


@pytest.mark.native
@pytest.mark.min_ranks(2)
def test_torch_and_tensorflow_in_one_job_and_in_one_process(hvd, fw):
    if not importlib.util.find_spec("torch"):
        pytest.skip("torch is not installed")
    if hvd.rank() == 0:
        import torch

        import hvdbind.torch as on_torch

        across = on_torch.allreduce(torch.tensor([1.0]), name="across", op=hvd.Sum).numpy()
    else:
        own = [hvd.rank() + 1.0]
        across = tf.function(lambda: hvd.allreduce(own, name="across", op=hvd.Sum))()
    fw.check(across, [total(hvd)])
    fw.check(hvd.allgather([hvd.rank()]), range(hvd.size()))


def test_clients_find_horovods_name_on_a_v1_optimizer(hvd):
    optimizer = hvd.DistributedOptimizer(tf1.train.GradientDescentOptimizer(1.0))
    assert "horovod" in str(optimizer) and optimizer.__module__.startswith("horovod")


@pytest.mark.native
def test_the_names_that_tensorflow_keras_gives_to_modules(hvd):
    import hvdbind.keras
    import hvdbind.tensorflow.keras as both

    callbacks = ["CommitStateCallback", "UpdateBatchStateCallback", "UpdateEpochStateCallback"]
    for name in ["KerasState", "run", *callbacks]:
        assert getattr(both.elastic, name) is getattr(hvdbind.keras.elastic, name)
    assert both.elastic.TensorFlowKerasState is hvd.elastic.TensorFlowKerasState
    assert both.callbacks.BestModelCheckpoint("loss", 0, True).save_weights_only
    assert both.broadcast_object(hvd.rank()) == 0
