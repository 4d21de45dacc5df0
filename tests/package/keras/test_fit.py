"""Keras's own callbacks decide alike on all ranks."""

import numpy as np
import pytest

from harness.keras_training import STEPS, compiled, data, fit, library, on_each_keras, rate_of

pytestmark = pytest.mark.min_ranks(2)


def scoring(hvd):
    """Rank 0's score improves, while the average worsens."""
    slope = 3 * hvd.size() if hvd.rank() == 1 else -1
    return library()[0].callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: logs.update(score=float(epoch * slope))
    )


@on_each_keras
@pytest.mark.parametrize("ours", ["average", "broadcast"])
def test_a_monitored_metric_is_averaged_first(hvd, ours):
    keras, _ = library()
    model = compiled(hvd.DistributedOptimizer(keras.optimizers.SGD(0.08)))
    watch = {"monitor": "score", "mode": "min"}
    best = keras.callbacks.ModelCheckpoint(
        "best.weights.h5", save_best_only=True, save_weights_only=True, **watch
    )
    losses = []
    callbacks = [
        scoring(hvd),
        *[best] * (hvd.rank() == 0),
        keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=1, **watch),
        keras.callbacks.EarlyStopping(patience=2, **watch),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: losses.append(logs["loss"])),
        hvd.callbacks.MetricAverageCallback()
        if ours == "average"
        else hvd.callbacks.BroadcastGlobalVariablesCallback(0),
    ]
    for rate in (0.02, 0.005):
        history = fit(model, [hvd.rank()], STEPS, epochs=5, callbacks=callbacks)
        assert (history.epoch, rate_of(model)) == ([0, 1, 2], pytest.approx(rate))
    assert hvd.rank() or best.best == 0
    assert len(set(hvd.allgather_object(losses[0]))) == hvd.size()


@on_each_keras
def test_one_rank_may_decide_for_all(hvd):
    keras, _ = library()
    model = compiled(hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)))
    stop = keras.callbacks.EarlyStopping("loss", min_delta=100)
    only_here = [stop] * (hvd.rank() == 0)

    averaging = [hvd.callbacks.MetricAverageCallback(), *only_here]
    assert fit(model, [hvd.rank()], STEPS, epochs=4, callbacks=averaging).epoch == [0, 1]

    def tell(epoch, logs):
        model.stop_training = hvd.broadcast_object(model.stop_training)

    telling = keras.callbacks.LambdaCallback(on_epoch_end=tell)
    by_hand = [hvd.callbacks.BroadcastGlobalVariablesCallback(0), *only_here, telling]
    assert fit(model, [hvd.rank()], STEPS, epochs=4, callbacks=by_hand).epoch == [0, 1]


def test_an_infinite_loss_on_one_rank_stops_all_at_that_batch(hvd):
    keras, _ = library()
    model = compiled(hvd.DistributedOptimizer(keras.optimizers.SGD(0.0)), loss="mae")
    inputs, targets = data([hvd.rank()])
    targets[4] = np.inf if hvd.rank() == 1 else 0  # the gradient stays finite
    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
    callbacks += [keras.callbacks.TerminateOnNaN()] * (hvd.rank() == 0)
    model.fit(inputs, targets, 3, epochs=2, verbose=0, shuffle=False, callbacks=callbacks)
    assert model.optimizer.iterations.numpy() == 2


@on_each_keras
def test_a_list_of_callbacks_may_serve_loops_that_have_no_model(hvd):
    listed = library()[0].callbacks.CallbackList([hvd.callbacks.MetricAverageCallback()])
    seen = []
    listed.callbacks.append(
        library()[0].callbacks.LambdaCallback(
            on_epoch_end=lambda _, logs: seen.append(logs["loss"])
        )
    )
    for _ in range(2):
        listed.on_train_begin()
        listed.on_epoch_end(0, {"loss": 2.0 * hvd.rank()})
        listed.on_train_end()
    assert seen == [hvd.size() - 1] * 2
