"""The replica check in `fit`."""

import pytest

from harness.keras_training import assert_same_weights, fit, library, make_model
from harness.replicas import checking

pytestmark = pytest.mark.min_ranks(2)


@pytest.mark.parametrize("eagerly", [False, True])
def test_a_forgotten_broadcast_is_an_error_on_every_rank(hvd, eagerly):
    keras, _ = library()
    model = make_model()
    weights = model.get_weights()
    weights[2][0, 0] += hvd.rank() == 1
    model.set_weights(weights)
    with checking("error"), pytest.raises(Exception, match="The replicas differ") as caught:
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.1))
        model.compile(optimizer, "mse", run_eagerly=eagerly)
        fit(model, [hvd.rank()])
    first = model.layers[-1].kernel
    assert getattr(first, "path", first.name) in str(caught.value)
    assert "and another on rank 1" in str(caught.value)
    assert "differs by up to 1," in str(caught.value)
    assert isinstance(caught.value, hvd.HorovodInternalError) or not eagerly


@pytest.mark.parametrize("kind", ["variable", "schedule", "legacy"])
def test_a_learning_rate_that_differs_is_reported_once(hvd, kind):
    keras, is_3 = library()
    if kind == "legacy" and is_3:
        pytest.skip("this Keras lacks it")
    rate = 0.1 / (hvd.rank() + 1)
    if kind == "schedule":
        rate = keras.optimizers.schedules.ExponentialDecay(rate, 10, 0.5)
    sgd = keras.optimizers.legacy.SGD if kind == "legacy" else keras.optimizers.SGD
    with checking("warn") as messages:
        model = make_model()
        model.compile(hvd.DistributedOptimizer(sgd(rate)), "mse")
        fit(model, [hvd.rank()], epochs=2)
    (message,) = [text for own in hvd.allgather_object(messages) for text in own]
    assert "the learning rate has one value on rank 0 and another on rank 1" in message


@pytest.mark.parametrize("case", ["steps_per_execution", "passes", "twice a batch"])
def test_a_broadcast_after_the_first_batch_is_no_alarm(hvd, case):
    keras, _ = library()
    model = make_model(seed=hvd.rank())
    options = {"backward_passes_per_step": 2} if case == "passes" else {}
    callback = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
    callbacks = [keras.callbacks.LambdaCallback(on_batch_end=callback.on_batch_end)]
    if case == "twice a batch":  # as a GAN does, whose parts are built by its first batch

        def update_again(batch, logs):
            for _ in range(2):
                weights = (
                    extra.model.trainable_weights
                )  # which JAX's `fit` gives only to a callback
                model.optimizer.apply_gradients((w * 0.1, w) for w in weights)

        def scramble(logs):
            model.set_weights(make_model(seed=hvd.rank()).get_weights())

        extra = keras.callbacks.LambdaCallback(on_batch_end=update_again)
        late = keras.callbacks.LambdaCallback(on_train_begin=scramble)
        callbacks = [extra, callback, late]
    with checking("error"):
        plain = keras.optimizers.SGD(0.1, 0.9, use_ema=case == "passes")
        optimizer = hvd.DistributedOptimizer(plain, **options)
        steps = 4 if case == "steps_per_execution" else 1
        model.compile(optimizer, "mse", steps_per_execution=steps)
        callback.set_model(model)
        fit(model, [hvd.rank()], epochs=3, callbacks=callbacks)
        first = make_model()
        first.set_weights(hvd.broadcast_object(model.get_weights()))
        assert_same_weights(model, first, 0)

        model.set_weights(make_model(seed=hvd.rank()).get_weights())
        with pytest.raises(Exception, match="The replicas differ"):
            fit(model, [hvd.rank()], epochs=20)
