"""`fit` on N ranks against one process on the combined batch, on each Keras and backend."""

import importlib
import os
import warnings
from pathlib import Path

import numpy as np
import pytest

from harness.programs import VARIANTS

STEPS, BATCH = 4, 3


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
    reference = make_model()
    reference.compile(optimizer, "mse")
    fit(reference, range(hvd.size()), **options)
    return reference


@pytest.mark.parametrize("case", ["clipnorm", "accumulation", "steps_per_execution", "legacy"])
def test_fit_equals_one_process(hvd, case):
    keras, is_3 = library()
    if case == ("legacy" if is_3 else "accumulation"):
        pytest.skip("this Keras lacks it")
    if case == "steps_per_execution" and keras.backend.backend() == "torch":
        pytest.skip("this backend lacks it")
    settings = {
        "clipnorm": 0.1,
        **({"gradient_accumulation_steps": 2} if case == "accumulation" else {}),
    }
    sgd = keras.optimizers.legacy.SGD if case == "legacy" else keras.optimizers.SGD
    model, together = make_model(), 2 if case == "steps_per_execution" else 1
    model.compile(
        hvd.DistributedOptimizer(sgd(0.5, 0.9, **settings)), "mse", steps_per_execution=together
    )
    fit(model, [hvd.rank()])
    assert_same_weights(model, one_process(hvd, sgd(0.5, 0.9, **settings)))


def test_local_passes_and_the_broadcast_callback(hvd):
    keras, _ = library()
    model, options = make_model(seed=hvd.rank()), {"average_aggregated_gradients": True}
    optimizer = keras.optimizers.SGD(0.1, 0.9)
    model.compile(hvd.DistributedOptimizer(optimizer, backward_passes_per_step=2, **options), "mse")
    fit(model, [hvd.rank()], callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    assert_same_weights(model, one_process(hvd, keras.optimizers.SGD(0.1, 0.9), batches_per_step=2))
    assert int(np.asarray(optimizer.iterations)) == STEPS


@pytest.mark.min_ranks(2)
def test_fit_turns_jit_off_and_warns_once(hvd):
    keras, _ = library()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            model = make_model()
            model.compile(
                hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse", jit_compile=True
            )
            fit(model, [hvd.rank()])
    assert sum("jit_compile off" in str(warning.message) for warning in caught) == 1
    assert_same_weights(model, one_process(hvd, keras.optimizers.SGD(0.1)))


def test_an_overflow_on_one_rank_makes_all_skip_the_step(hvd):
    keras, _ = library()
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        model = make_model()
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse")
    finally:
        keras.mixed_precision.set_global_policy("float32")
    inputs = data([hvd.rank()])[0][:BATCH]
    targets = model.predict_on_batch(inputs).astype("float32") + 0.01
    model.train_on_batch(inputs, targets + 1000 * (hvd.rank() == 0))
    assert_same_weights(model, make_model(), 0)
    model.train_on_batch(inputs, targets)
    first, *others = hvd.allgather_object(model.get_weights()[-1])
    assert (first != make_model().get_weights()[-1]).all()
    assert all((first == other).all() for other in others)


def test_local_layers_are_neither_averaged_nor_broadcast(hvd):
    keras, _ = library()
    model = make_model(seed=hvd.rank())
    local = model.layers[-1]
    optimizer = hvd.PartialDistributedOptimizer(keras.optimizers.SGD(0.1), local_layers=[local])
    model.compile(optimizer, "mse")
    callback = hvd.callbacks.BroadcastGlobalVariablesCallback(0, local_variables=local.weights)
    fit(model, [hvd.rank()], callbacks=[callback])
    shared, _, own, _ = (set(hvd.allgather_object(w.tobytes())) for w in model.get_weights())
    assert (len(shared), len(own)) == (1, hvd.size())


def test_gradients_are_reduced_once_however_they_come(hvd):
    keras, is_3 = library()
    if keras.backend.backend() == "torch":
        pytest.skip("tapes are TensorFlow's")
    import tensorflow as tf

    import hvdbind.tensorflow as on_tf

    for way in ["plain tape", "distributed tape", *["compute and edit"] * (not is_3)]:
        weight = (keras if is_3 else tf).Variable(0.0)
        optimizer = on_tf.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)
        with tf.GradientTape() as tape:
            loss = weight * (hvd.rank() + 1.0)
        if way == "compute and edit":
            grads = [grad + 0 for grad, _ in optimizer.compute_gradients(loss, [weight], tape)]
        else:
            wrapped = (
                tape if way == "plain tape" else on_tf.DistributedGradientTape(tape, op=hvd.Sum)
            )
            grads = wrapped.gradient(loss, [weight])
        optimizer.apply_gradients(zip(grads, [weight]))
        assert weight.numpy() == -sum(range(hvd.size() + 1)), way


def test_load_model_goes_on_where_the_saved_one_stopped(hvd):
    keras, _ = library()
    model, path = make_model(), f"model{hvd.rank()}.keras"
    model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam(0.1)), "mse")
    fit(model, [hvd.rank()])
    model.save(path)
    loaded = hvd.load_model(path)
    fit(loaded, [hvd.rank()])
    assert_same_weights(loaded, one_process(hvd, keras.optimizers.Adam(0.1), epochs=2), 1e-4)


def test_learning_rate_callbacks(hvd):
    keras, _ = library()
    model, rates, size = make_model(), [], hvd.size()
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.08, 0.9)), "mse")
    note = keras.callbacks.LambdaCallback(
        on_batch_end=lambda batch, logs: rates.append(float(model.optimizer.learning_rate.numpy()))
    )
    warmup = hvd.callbacks.LearningRateWarmupCallback(0.08, warmup_epochs=1)
    decay = hvd.callbacks.LearningRateScheduleCallback(0.08, 0.5, start_epoch=1)
    fit(model, [hvd.rank()], epochs=3, callbacks=[warmup, decay, note])
    rising = np.linspace(0.08 / size, 0.08, STEPS + 1)[1:]
    np.testing.assert_allclose(rates, [*rising, *[0.08] * STEPS, *[0.04] * STEPS], rtol=1e-6)


@pytest.mark.parametrize("correction", [False, True])
def test_momentum_correction(hvd, correction):
    """With a gradient of 1 throughout, the velocity can be followed by hand."""
    keras, _ = library()
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input([1]), layer])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(1.0, 0.5)), "mae")
    schedule = hvd.callbacks.LearningRateScheduleCallback(1.0, 0.25, momentum_correction=correction)
    model.fit(np.ones((1, 1)), np.full((1, 1), -99.0), epochs=2, verbose=0, callbacks=[schedule])
    carried = 0.5 * (0.25 if correction else 1)
    assert model.get_weights()[0].item() == pytest.approx(-1 - carried - 0.25)


def test_metrics_are_averaged_for_later_callbacks(hvd):
    keras, _ = library()
    model = make_model()
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.0)), "mse")
    best = hvd.callbacks.BestModelCheckpoint(monitor="loss")
    with pytest.raises(ValueError, match="filepath"):
        fit(model, [hvd.rank()], callbacks=[best])
    best.filepath = f"best{hvd.rank()}.keras"
    history = fit(model, [hvd.rank()], callbacks=[hvd.callbacks.MetricAverageCallback(), best])
    inputs, targets = data(range(hvd.size()))
    expected = np.mean((model.predict_on_batch(inputs) - targets) ** 2)
    assert history.history["loss"] == [pytest.approx(expected, rel=1e-5)]
    assert best.best == pytest.approx(expected, rel=1e-5) and Path(best.filepath).exists()


def test_collectives_on_plain_values(hvd):
    rank, size = hvd.rank(), hvd.size()
    assert float(hvd.allreduce(rank + 1.0)) == pytest.approx((size + 1) / 2)
    assert float(hvd.allreduce(rank + 1.0, op=hvd.Max)) == size
    assert np.asarray(hvd.allgather([rank])).tolist() == list(range(size))
    assert int(hvd.broadcast(rank, size - 1)) == size - 1
    assert np.asarray(hvd.reducescatter([1.0] * size, op=hvd.Sum)).tolist() == [size]


def test_the_example_saves_a_model_that_opens_without_hvdbind(programs, framework):
    variables = VARIANTS.get(framework, {})
    programs.example("keras_digits.py", **variables)
    programs.python(
        f"""
        import sys
        sys.modules["hvdbind"] = sys.modules["horovod"] = None
        import {"tf_keras" if framework == "keras-2" else "keras"} as keras
        optimizer = keras.models.load_model("digits.keras").optimizer
        assert isinstance(optimizer, keras.optimizers.Adam) and optimizer.iterations.numpy() > 100
        assert all(variable.numpy().any() for variable in optimizer.variables)
        """,
        **variables,
    )
