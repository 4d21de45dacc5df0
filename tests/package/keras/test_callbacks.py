"""Horovod's callbacks for learning rates and metrics."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from harness.keras_training import (
    STEPS,
    compiled,
    data,
    fit,
    library,
    make_model,
    on_each_keras,
)
from harness.replicas import checking


def test_learning_rate_callbacks(hvd):
    keras, _ = library()
    model, rates, size = make_model(), [], hvd.size()
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.08, 0.9)), "mse")
    note = keras.callbacks.LambdaCallback(
        on_batch_end=lambda batch, logs: rates.append(
            float(np.array(note.model.optimizer.learning_rate))
        )
    )
    warmup = hvd.callbacks.LearningRateWarmupCallback(0.08, warmup_epochs=1)
    decay = hvd.callbacks.LearningRateScheduleCallback(0.08, 0.5, start_epoch=1)
    fit(model, [hvd.rank()], epochs=3, callbacks=[warmup, decay, note])
    rising = np.linspace(0.08 / size, 0.08, STEPS + 1)[1:]
    np.testing.assert_allclose(rates, [*rising, *[0.08] * STEPS, *[0.04] * STEPS], rtol=1e-6)


@on_each_keras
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


@on_each_keras
def test_metrics_are_averaged_for_later_callbacks(hvd):
    keras, _ = library()
    model = make_model()
    compiled(hvd.DistributedOptimizer(keras.optimizers.SGD(0.0)), model)
    best = hvd.callbacks.BestModelCheckpoint(monitor="loss")
    with pytest.raises(ValueError, match="filepath"):
        fit(model, [hvd.rank()], callbacks=[best])
    best.filepath = f"best{hvd.rank()}.keras"
    history = fit(model, [hvd.rank()], callbacks=[hvd.callbacks.MetricAverageCallback(), best])
    inputs, targets = data(range(hvd.size()))
    expected = np.mean((model.predict_on_batch(inputs) - targets) ** 2)
    assert history.history["loss"] == [pytest.approx(expected, rel=1e-5)]
    assert best.best == pytest.approx(expected, rel=1e-5) and Path(best.filepath).exists()


@on_each_keras
@checking("error")
def test_a_metric_that_only_one_rank_has_reaches_all(hvd):
    keras, _ = library()
    model = make_model()
    compiled(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), model)
    plateau = keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=100)
    history = fit(
        model,
        [hvd.rank()],
        epochs=3,
        validation_data=None if hvd.rank() else data([9]),
        callbacks=[hvd.callbacks.MetricAverageCallback(), plateau],
    )
    assert float(model.optimizer.learning_rate.numpy()) == pytest.approx(0.025)
    inputs, targets = data([9])
    expected = np.mean((model.predict_on_batch(inputs) - targets) ** 2)
    assert history.history["val_loss"][-1] == pytest.approx(expected, rel=1e-5)


def test_a_pickle_of_an_earlier_release_finds_the_callbacks_for_learning_rates(hvd):
    for name in ("LearningRateScheduleCallback", "LearningRateWarmupCallback"):
        named = f"chvdbind.keras.learning_rate\n{name}\n.".encode()
        assert pickle.loads(named) is getattr(hvd.callbacks, name)
