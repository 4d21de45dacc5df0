"""Broadcasts and rollbacks carry all of the state."""

from contextlib import ExitStack

import numpy as np
import pytest
import tensorflow as tf

from harness.inputs import total
from hvdbind.common.elastic import run_fn
from hvdbind.common.exceptions import HostsUpdatedInterrupt

tf1 = tf.compat.v1


def values_of(rank):
    return [
        tf.constant(b"\xff" * rank + b"text\0"),
        tf.constant(["a" * (5 - rank), ""]),
        tf.constant([rank == 0, rank != 0]),
        tf.constant(2**62 + rank),
        tf.constant(2**63 + rank, tf.uint64),
        tf.constant(rank + 0.5, tf.bfloat16),
        tf.constant(rank + 1j),
        tf.range(rank + 1.0),
    ]


def variables_of(rank):
    """The last one has no fixed shape."""
    *fixed, ragged = values_of(rank)
    return [*map(tf.Variable, fixed), tf.Variable(ragged, shape=[None])]


def assert_equal(found, expected):
    assert [np.array(v, object).tolist() for v in found] == [
        np.array(v, object).tolist() for v in expected
    ]


def assert_holds(variables, rank):
    assert_equal([v.numpy() for v in variables], [v.numpy() for v in values_of(rank)])


@pytest.mark.parametrize("traced", [False, True])
def test_a_broadcast_takes_variables_of_every_kind(hvd, traced):
    root, variables = hvd.size() - 1, variables_of(hvd.rank())
    generator = tf.random.Generator.from_seed(hvd.rank())

    def broadcast():
        hvd.broadcast_variables([*variables, generator], root)

    (tf.function(broadcast) if traced else broadcast)()
    assert_holds(variables, root)
    assert generator.normal([]) == tf.random.Generator.from_seed(root).normal([])


def test_the_hook_takes_every_kind_and_what_later_hooks_make(hvd):
    class Late(tf1.train.SessionRunHook):
        def begin(self):
            variables.append(tf1.Variable(hvd.rank(), name="late"))
            if hvd.rank() == 0:
                tf1.Variable(1.0, name="on_the_root_alone")

    expected = [*(value.numpy() for value in values_of(0)), b"0", 0]
    with tf.Graph().as_default():
        variables = [*variables_of(hvd.rank()), tf1.Variable(str(hvd.rank()), use_resource=False)]
        hooks = [hvd.BroadcastGlobalVariablesHook(0), Late()]
        with tf1.train.MonitoredTrainingSession(hooks=hooks) as session:
            assert_equal(session.run(variables), expected)


def accumulating(hvd, **options):
    sgd = tf1.train.GradientDescentOptimizer(1.0)
    return hvd.DistributedOptimizer(sgd, backward_passes_per_step=2, **{"op": hvd.Sum, **options})


def test_a_broadcast_between_two_passes_leaves_each_rank_its_sums(hvd):
    with tf.Graph().as_default(), tf1.Session() as session:
        weight = tf1.Variable(0.0)
        train = accumulating(hvd).minimize(weight * (hvd.rank() + 1))
        broadcast = hvd.broadcast_global_variables(0)
        for op in (tf1.global_variables_initializer(), train, broadcast, train):
            session.run(op)
        assert session.run(weight) == -2 * total(hvd)


def test_a_state_takes_variables_of_every_kind(hvd):
    variables = variables_of(hvd.rank())
    state = hvd.elastic.TensorFlowState(variables)
    state.sync()
    assert_holds(variables, 0)
    for variable, value in zip(variables, values_of(3)):
        variable.assign(value)
    state.restore()
    assert_holds(variables, 0)


def test_a_states_keywords_stay_the_objects_that_a_function_has_traced(hvd):
    def trainer(seed):
        module, step = tf.Module(), tf.Variable(seed)
        module.weights, module.noise = (
            [tf.Variable(1.0 + seed)],
            tf.random.Generator.from_seed(seed),
        )
        generator, adam = tf.random.Generator.from_seed(seed), tf.keras.optimizers.Adam(0.1)
        adam.build(module.weights)

        @tf.function
        def train():
            grad = module.noise.normal([]) + generator.normal([]) + float(step.assign_add(1))
            adam.apply_gradients([(grad, module.weights[0])])
            return module.weights[0].read_value()

        return train, {"module": module, "more": {"step": step, "adam": adam}, "rng": generator}

    (train, keywords), (undisturbed, _) = trainer(hvd.rank()), trainer(0)
    state = hvd.elastic.TensorFlowState(**keywords)
    state.sync()
    train()
    state.commit()
    train()
    state.restore()
    undisturbed()
    assert train() == undisturbed()
    assert state.module is keywords["module"] and state.more["step"].numpy() == 2
    with pytest.raises(ValueError, match="Call its build"):
        hvd.elastic.TensorFlowState(optimizer=tf.keras.optimizers.Adam())


def test_a_state_takes_the_global_variables_that_are_made_before_training(hvd):
    with tf.Graph().as_default(), tf1.Session() as session:
        weight = tf1.Variable(1.0)
        session.run(weight.initializer)
        state = hvd.elastic.TensorFlowState()
        train = tf1.train.MomentumOptimizer(1.0, 0.5).minimize(weight * (hvd.rank() + 1))
        session.run(tf1.global_variables_initializer())
        session.run(train)
        state.sync()
        session.run(train)
        state.restore()
        assert session.run(tf1.global_variables()) == [0, 1]


@pytest.mark.native
@pytest.mark.parametrize("form", ["eager", "function", "session", "adasum"])
def test_a_reset_or_a_rollback_between_two_passes_begins_a_new_round(hvd, form):
    with ExitStack() as stack:
        in_session = form in ("session", "adasum")
        if in_session:
            session = stack.enter_context(tf1.Session(graph=tf.Graph()))
        weight = tf.Variable(0.0)
        optimizer = accumulating(hvd, op=hvd.Adasum if form == "adasum" else hvd.Sum)

        def train(slope):
            return optimizer.minimize(lambda: weight * slope, var_list=[weight])

        if in_session:
            fed = tf1.placeholder(tf.float32, [])
            step = session.make_callable(train(fed), [fed])
            session.run(tf1.global_variables_initializer())
        else:
            step = tf.function(train) if form == "function" else train

        def check_a_round(number):
            """Adasum takes the mean of parallel changes."""
            slope, change = (1, 2) if form == "adasum" else (hvd.rank() + 1, 2 * total(hvd))
            for _ in range(2):
                step(np.float32(slope))
            found = session.run(weight) if in_session else weight.numpy()
            assert found == pytest.approx(-number * change)

        state = hvd.elastic.TensorFlowState([weight])
        step(np.float32(100))
        state.restore()
        check_a_round(1)

        def interrupted(state):
            if not state.was_reset:
                state.was_reset = True
                step(np.float32(0 if form == "adasum" else 100))  # whose passes move the weights
                raise HostsUpdatedInterrupt(skip_sync=True)
            check_a_round(2)

        knows_no_session = hvd.elastic.ObjectState(hvd.broadcast_object, hvd.rank, was_reset=False)
        run_fn(interrupted, lambda: None)(knows_no_session)
