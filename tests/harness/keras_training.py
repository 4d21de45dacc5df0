"""A small Keras model, its data, and the one process that ranks are compared with."""

import importlib
import os

import numpy as np
import pytest

STEPS, BATCH = 4, 3

# For what differs between Keras 2 and 3, but not between backends. These two take the least time.
on_each_keras = pytest.mark.frameworks("keras-2", "keras-torch")


def library():
    keras = importlib.import_module("tf_keras" if "TF_USE_LEGACY_KERAS" in os.environ else "keras")
    return keras, keras.__version__.startswith("3")


def make_model(seed=0, dtype=None):
    keras, _ = library()
    layers = [keras.layers.Dense(5, "tanh", dtype=dtype), keras.layers.Dense(2, dtype=dtype)]
    model = keras.Sequential([keras.Input([4]), *layers])
    random = np.random.default_rng(seed)
    model.set_weights([random.normal(size=weight.shape) for weight in model.get_weights()])
    return model


def compiled(optimizer, model=None, loss="mse"):
    model = model or make_model()
    keras, _ = library()
    # Tracing would take longer than training, but JAX compiles each op of an eager step.
    model.compile(optimizer, loss, run_eagerly=keras.backend.backend() != "jax")
    return model


def rate_of(model):
    return float(model.optimizer.learning_rate.numpy())


def data(ranks):
    """Each batch has a part from each of the ranks."""
    parts = [np.random.default_rng(rank).normal(size=(STEPS, BATCH, 6)) for rank in ranks]
    rows = np.concatenate(parts, axis=1).reshape(-1, 6).astype("float32")
    return rows[:, :4], rows[:, 4:]


def fit(model, ranks, batches_per_step=1, **options):
    batch_size = BATCH * len(ranks) * batches_per_step
    return model.fit(*data(ranks), batch_size=batch_size, shuffle=False, verbose=0, **options)


def assert_same_weights(model, reference, tolerance=1e-5):
    for ours, expected in zip(model.get_weights(), reference.get_weights()):
        np.testing.assert_allclose(ours, expected, rtol=tolerance, atol=tolerance)


def one_process(hvd, optimizer, **options):
    reference = compiled(optimizer)
    fit(reference, range(hvd.size()), **options)
    return reference
