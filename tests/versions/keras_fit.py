"""`fit` with Horovod's optimizer and callbacks, for Keras 2 and 3."""

import os

import checks


def check_training(hvd, keras, jit_compile):
    """Trains, saves, opens and trains on. Returns the first model."""
    features, targets, weights = checks.own_problem(hvd)
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([hvd.broadcast_object(weights)])
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(checks.RATE))
    model.compile(optimizer, "mse", jit_compile=jit_compile)
    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.MetricAverageCallback(),
    ]
    history = model.fit(features, targets, epochs=checks.STEPS, callbacks=callbacks, verbose=0)
    checks.check_trained(*model.get_weights())
    checks.same(*hvd.allgather_object(history.history["loss"]))

    os.mkdir(folder := f"rank-{hvd.rank()}")  # Keras 3.4 writes a file of a fixed name beside it
    model.save(path := f"{folder}/model.keras")
    opened = hvd.load_model(path)
    opened.train_on_batch(features, targets)
    checks.check_trained(*opened.get_weights(), checks.STEPS + 1)
    return model
