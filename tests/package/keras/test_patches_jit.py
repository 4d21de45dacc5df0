"""`fit` with `jit_compile=True` stays compiled where it can, and runs in any case."""

import warnings
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

from harness.keras_training import assert_same_weights, fit, library, make_model, one_process
from harness.replicas import checking

pytestmark = pytest.mark.min_ranks(2)


def can_compile(hvd):
    keras, is_3 = library()
    return is_3 and keras.backend.backend() != "torch" and hvd.engine_name() != "horovod"


def with_xla_on_tensorflow(hvd):
    keras, _ = library()
    if not can_compile(hvd) or keras.backend.backend() != "tensorflow":
        pytest.skip("this Keras, backend or engine lacks it")
    import tensorflow as tf

    return keras, tf


@contextmanager
def observing():
    """Gives the warnings about jit_compile, and a mock that counts XLA's calls of hvdbind."""
    from hvdbind.keras import patches
    from hvdbind.xla import ffi

    patches._warn_once.cache_clear()
    counting, messages = mock.patch.object(ffi, "handler_of", wraps=ffi.handler_of), []
    with warnings.catch_warnings(record=True) as caught, counting as calls, checking("error"):
        warnings.simplefilter("always")
        yield messages, calls
    messages += [str(each.message) for each in caught if "jit_compile off" in str(each.message)]


@pytest.mark.parametrize("case", ["plain", "steps_per_execution", "passes"])
def test_fit_equals_one_process(hvd, case):
    keras, _ = library()
    passes = 2 if case == "passes" else 1
    if case != "plain" and not can_compile(hvd):
        pytest.skip("this runs uncompiled, as in test_optimizer.py")
    with observing() as (messages, calls):
        for _ in range(1 if can_compile(hvd) else 2):
            model = make_model()
            optimizer = hvd.DistributedOptimizer(
                keras.optimizers.SGD(0.1, 0.9),
                backward_passes_per_step=passes,
                average_aggregated_gradients=True,
            )
            together = 2 if case == "steps_per_execution" else 1
            model.compile(optimizer, "mse", jit_compile=True, steps_per_execution=together)
            fit(model, [hvd.rank()])
    assert bool(model.jit_compile) == calls.called == can_compile(hvd) == (not messages)
    assert len(messages) <= 1
    expected = one_process(hvd, keras.optimizers.SGD(0.1, 0.9), batches_per_step=passes)
    assert_same_weights(model, expected)


@pytest.mark.parametrize("cause", ["sparse gradients", "numbers of rows", "cannot compile"])
def test_a_step_that_xla_cannot_express_runs_uncompiled(hvd, cause):
    keras, tf = with_xla_on_tensorflow(hvd)
    rank, size = hvd.rank(), hvd.size()

    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.table = self.add_weight(shape=[size, 1], initializer="zeros")

        def call(self, ids):
            if cause == "sparse gradients":
                return tf.gather(self.table, ids)
            if cause == "numbers of rows":
                ids = hvd.allgather(tf.repeat(ids, rank + 1))[:1] * 0 + ids
            else:
                ids = tf.ensure_shape(tf.numpy_function(np.copy, [ids], ids.dtype), [None])
            return tf.one_hot(ids, size) @ self.table

        def compute_output_shape(self, shape):
            return (*shape, 1)

    with observing() as (messages, calls):
        model = Model()
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(1.0)), "mae", jit_compile=True)
        batch = np.array([rank], "int32"), np.full((1, 1), 9.0)
        model.fit(*batch, epochs=2, verbose=0, validation_data=batch)
    assert not (model.jit_compile or calls.called)
    assert len(messages) == 1 and cause in messages[0]
    np.testing.assert_allclose(model.get_weights()[0], 2 / size, 1e-6)


def test_a_train_step_with_two_optimizers_stays_compiled(hvd):
    keras, tf = with_xla_on_tensorflow(hvd)

    class TwoParts(keras.Model):
        def __init__(self, wrap):
            super().__init__()
            self.body, self.second = make_model(), wrap(keras.optimizers.Adam(0.01))
            self.compile(wrap(keras.optimizers.SGD(0.1)), jit_compile=wrap is not unchanged)

        def call(self, inputs):
            return self.body(inputs)

        def train_step(self, data):
            for optimizer, layer in zip([self.optimizer, self.second], self.body.layers):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
                optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
            return {"loss": loss}

    def unchanged(optimizer):
        return optimizer

    with observing() as (messages, calls):
        model, expected = TwoParts(hvd.DistributedOptimizer), TwoParts(unchanged)
        fit(model, [hvd.rank()])
    fit(expected, range(hvd.size()))
    assert model.jit_compile and calls.called and not messages
    assert_same_weights(model.body, expected.body, 1e-4)
