"""Elastic state for TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf

from harness.programs import HVDRUN

pytestmark = pytest.mark.native


def test_a_graph_follows_the_size_of_the_job(programs):
    source = """
        import tensorflow as tf, hvdbind.tensorflow as hvd
        from harness.elastic import die_if_due
        hvd.init()
        dense, table = tf.Variable(10.0 * hvd.rank()), tf.Variable([0.0, 0.0])

        @tf.function
        def step(factor):
            with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
                loss = factor * (dense + tf.gather(table, [1])[0])
            grad, slices = tape.gradient(loss, [dense, table])
            dense.assign_add(grad)
            table.scatter_add(slices)

        @hvd.elastic.run
        def train(state):
            while state.step < 4:
                die_if_due(state.step)
                step(tf.constant(hvd.rank() + 1.0))
                state.step += 1
                if state.step == 2:
                    state.commit()

        train(hvd.elastic.TensorFlowState([dense, table], step=0))
        assert dense == table[1] == 1.5 + 1.5 + 1 + 1, (dense, table)
        """
    programs.run([*HVDRUN, "-np", "2", "--min-np", "1", *programs.script(source)], DEATHS="0@3")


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
