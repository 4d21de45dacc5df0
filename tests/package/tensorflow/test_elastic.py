"""Elastic state for TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf

from harness.inputs import total
from harness.resizing import run_resizing

pytestmark = pytest.mark.native


def test_graphs_follow_a_job_that_grows_replaces_a_worker_and_shrinks(programs):
    source = """
        import os, numpy as np, pytest, tensorflow as tf, hvdbind.tensorflow as hvd
        from harness.resizing import SIZES, await_size_of, rows_for
        tf1, pair = tf.compat.v1, hvd.ProcessSet([0, 1])
        hvd.init(process_sets=[pair])

        def trainer(optimizer, start, wrap_tape=lambda tape: tape):
            dense, table = tf.Variable(start), tf.Variable([start] * 2)

            @tf.function(input_signature=[tf.TensorSpec([None, 4])])
            def step(rows):
                with wrap_tape(tf.GradientTape()) as tape:
                    loss = tf.reduce_mean((rows * dense + tf.gather(table, [1]) - 1) ** 2)
                if isinstance(optimizer, tf1.train.Optimizer):
                    pairs = optimizer.compute_gradients(
                        lambda: tf.reduce_mean((rows * dense - tf.gather(table, [1])) ** 2),
                        [dense, table],
                    )
                else:
                    pairs = zip(tape.gradient(loss, [dense, table]), [dense, table])
                optimizer.apply_gradients(pairs)

            return step, [dense, table]

        def trainers(start, wrap, wrap_tape):
            v1, keras = tf1.train.GradientDescentOptimizer(0.1), tf.keras.optimizers.SGD(0.1)
            return [
                trainer(keras, start, wrap_tape),
                trainer(wrap(v1), start),
                trainer(wrap(v1, process_set=pair), start),
            ]

        start = 1.0 + int(os.environ["HVDBIND_WORKER"])
        ours = trainers(start, hvd.DistributedOptimizer, hvd.DistributedGradientTape)
        variables = [variable for _, own in ours for variable in own]

        def take_step(steps, number, rank, size):
            for step in steps[:2]:
                step(rows_for(number, rank, size))
            if SIZES[number] > 2:  # else the pair is the whole job, and is not registered
                steps[2](rows_for(number, rank, min(size, 2)))

        @tf.function(input_signature=[tf.TensorSpec([6])])
        def slopes(x):
            with tf.GradientTape(persistent=True) as tape:
                tape.watch(x)
                gathered = hvd.allgather(x, exact_gradient=True)
                results = [
                    gathered * tf.range(tf.size(gathered), dtype=tf.float32),
                    hvd.broadcast(x, 0, exact_gradient=True),
                    hvd.reducescatter(x, op=hvd.Sum),
                ]
            return [tape.gradient(result, x)[0] for result in results]

        @hvd.elastic.run
        def train(state):
            while state.step < len(SIZES):
                await_size_of(hvd, state, state.step)
                take_step([step for step, _ in ours], state.step, hvd.rank(), hvd.size())
                rank, size = hvd.rank(), hvd.size()
                assert slopes(tf.ones(6)) == [6 * rank * size, size * (rank == 0), size]
                state.step += 1
                if state.step != 5:  # so that the death undoes a step
                    state.commit()

        train(hvd.elastic.TensorFlowState(variables, step=0))
        alone = trainers(1.0, lambda optimizer, **_: optimizer, lambda tape: tape)
        for number in range(len(SIZES)):
            take_step([step for step, _ in alone], number, 0, 1)
        for variable, expected in zip(variables, [v for _, own in alone for v in own]):
            np.testing.assert_allclose(variable, expected, rtol=1e-5)

        for eagerly in (False, True):
            tf.config.run_functions_eagerly(eagerly)
            step, _ = trainer(tf.keras.optimizers.SGD(0.1), start, hvd.DistributedGradientTape)
            attempts = []

            @hvd.elastic.run
            def drift(state):
                attempts.append(1)
                for number in range(3):
                    step(rows_for(number, hvd.rank(), hvd.size()))

            with pytest.raises(tf.errors.FailedPreconditionError, match="The replicas differ"):
                drift(hvd.elastic.ObjectState(hvd.broadcast_object, hvd.rank))
            assert attempts == [1]
        print("finished")
        """
    assert run_resizing(programs, source).stdout.count("finished") == 2


def test_a_reset_drops_the_local_passes_of_a_session(hvd):
    tf1 = tf.compat.v1
    with tf.Graph().as_default(), tf1.Session() as session:
        weight, slope = tf1.Variable(0.0), tf1.placeholder(tf.float32, [])
        plain = tf1.train.GradientDescentOptimizer(1.0)
        optimizer = hvd.DistributedOptimizer(plain, backward_passes_per_step=2, op=hvd.Sum)
        train = optimizer.minimize(weight * slope)
        session.run([tf1.global_variables_initializer(), tf1.local_variables_initializer()])
        state = hvd.elastic.TensorFlowState()
        session.graph.finalize()
        session.run(train, {slope: 100})
        state.on_reset()
        for _ in range(2):
            session.run(train, {slope: hvd.rank() + 1})
        assert session.run(weight) == -2 * total(hvd)


def test_state_in_a_session(hvd):
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        variable = tf.compat.v1.get_variable("v", initializer=[hvd.rank() + 1.0])
        double = variable.assign(2 * variable)
        session.run(variable.initializer)
        state = hvd.elastic.TensorFlowState(batch=hvd.rank())
        graph.finalize()
        state.sync()
        np.testing.assert_array_equal(session.run(double), [2])
        state.restore()
        assert (session.run(variable), state.batch) == (1, 0)
