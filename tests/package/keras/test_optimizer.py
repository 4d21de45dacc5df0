"""`fit` on N ranks against one process on the combined batch, on each Keras and backend."""

import pytest

from harness.keras_training import (
    BATCH,
    STEPS,
    assert_same_weights,
    compiled,
    data,
    fit,
    library,
    make_model,
    on_each_keras,
    one_process,
)
from harness.replicas import checking


@pytest.mark.parametrize("case", ["clipnorm", "accumulation", "steps_per_execution", "legacy"])
def test_fit_equals_one_process(hvd, case):
    keras, is_3 = library()
    if case == ("legacy" if is_3 else "accumulation"):
        pytest.skip("this Keras lacks it")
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


def test_an_optimizer_may_be_wrapped_after_its_model_has_trained(hvd):
    keras, _ = library()
    model = one_process(hvd, keras.optimizers.SGD(0.1))
    hvd.DistributedOptimizer(model.optimizer)
    fit(model, [hvd.rank()])
    assert_same_weights(model, one_process(hvd, keras.optimizers.SGD(0.1), epochs=2))


def test_a_variable_may_come_twice_with_different_gradients(hvd):
    keras, is_3 = library()
    if not is_3:
        pytest.skip("Keras 2 has no variables of its own")
    weight, optimizer = keras.Variable([0.0]), hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
    grads = [keras.ops.convert_to_tensor([factor * (hvd.rank() + 1.0)]) for factor in (1, 10)]
    optimizer.apply_gradients(zip(grads, [weight, weight]))
    assert weight.numpy().item() == pytest.approx(-11 * (hvd.size() + 1) / 2)


def test_local_passes_and_the_broadcast_callback(hvd):
    keras, is_3 = library()
    model, options = make_model(seed=hvd.rank()), {"average_aggregated_gradients": True}
    optimizer = keras.optimizers.SGD(0.1, 0.9)
    model.compile(hvd.DistributedOptimizer(optimizer, backward_passes_per_step=2, **options), "mse")
    fit(model, [hvd.rank()], callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    assert_same_weights(model, one_process(hvd, keras.optimizers.SGD(0.1, 0.9), batches_per_step=2))
    assert optimizer.iterations.numpy() == (
        STEPS // 2 if is_3 else STEPS
    )  # the second as in Horovod


def test_local_passes_make_one_step_for_all_that_counts_steps(hvd):
    keras, is_3 = library()
    if not is_3:
        pytest.skip("this Keras counts passes, as in Horovod")

    def make_optimizer(wrap):
        rate = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
        adam = keras.optimizers.AdamW(rate, 0.1, use_ema=True, ema_overwrite_frequency=3)
        return keras.mixed_precision.LossScaleOptimizer(wrap(adam), dynamic_growth_steps=2)

    options = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    model = compiled(make_optimizer(lambda adam: hvd.DistributedOptimizer(adam, **options)))
    fit(model, [hvd.rank()], epochs=2)
    alone = one_process(hvd, make_optimizer(lambda adam: adam), batches_per_step=2, epochs=2)
    assert_same_weights(model, alone)
    assert model.optimizer.dynamic_scale.numpy() == 2**17


@on_each_keras
def test_a_fit_that_ends_before_its_first_step_keeps_its_weights(hvd):
    sgd = library()[0].optimizers.SGD(0.1, use_ema=True)
    model = compiled(hvd.DistributedOptimizer(sgd, backward_passes_per_step=2))
    model.optimizer.build(model.trainable_variables)
    fit(model, [hvd.rank()], STEPS)
    assert_same_weights(model, make_model(), 0)


@pytest.mark.frameworks("keras-torch")
def test_with_loss_scaling_a_multi_optimizer_is_wrapped_whole(hvd):
    optimizers = library()[0].optimizers
    if not hasattr(optimizers, "MultiOptimizer"):
        pytest.skip("this Keras lacks it")

    def train(ranks, whole=lambda plain: plain, part=lambda plain: plain):
        parts = optimizers.OptimizerMap(part(optimizers.SGD(0.1)))
        model = compiled(optimizers.LossScaleOptimizer(whole(optimizers.MultiOptimizer(parts))))
        fit(model, ranks, STEPS)
        return model

    with pytest.raises(ValueError, match="MultiOptimizer itself"):
        train([hvd.rank()], part=hvd.DistributedOptimizer)
    assert_same_weights(train([hvd.rank()], hvd.DistributedOptimizer), train(range(hvd.size())))


def normalizing(synchronized):
    keras, _ = library()
    if keras.backend.backend() != "tensorflow":
        pytest.skip("Keras synchronizes only on TensorFlow")
    # Horovod names its op after these two, and Keras's own names count a rank's earlier models.
    norm = keras.layers.BatchNormalization(momentum=0.5, synchronized=synchronized, name="norm")
    return keras.Sequential([keras.Input([4]), make_model(), norm], name="normalizing")


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_synchronized_batch_norm_takes_its_statistics_over_all_ranks(hvd, jit_compile):
    keras, is_3 = library()
    if jit_compile and not is_3:
        pytest.skip("this runs uncompiled")
    model, alone = normalizing(True), compiled(keras.optimizers.SGD(0.1), normalizing(False))
    model.compile(
        hvd.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse", jit_compile=jit_compile
    )
    if hvd.rank() == 0:  # neither of these involves the other ranks
        fit(compiled(keras.optimizers.SGD(0.1), normalizing(True)), [0], STEPS)
        weights = model.get_weights()
        model(data([0])[0], training=True)
        model.set_weights(weights)
    fit(model, [hvd.rank()])
    fit(alone, range(hvd.size()))
    assert_same_weights(model, alone, 1e-4)


@pytest.mark.min_ranks(2)
def test_a_loop_that_cannot_synchronize_a_batch_norm_says_so(hvd):
    model = normalizing(True)
    import tensorflow as tf

    optimizer = hvd.DistributedOptimizer(library()[0].optimizers.SGD(0.1))

    def step():
        with tf.GradientTape() as tape:
            loss = model(data([hvd.rank()])[0], training=True) ** 3
        weights = model.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))

    with pytest.raises(ValueError, match=r"hvd\.SyncBatchNormalization"):
        step()
    model.layers[-1].synchronized = False
    step()
    assert optimizer.iterations.numpy() == 1


@checking("error")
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
    for _ in range(3):
        model.train_on_batch(inputs, targets)
    first, *others = hvd.allgather_object(model.get_weights()[-1])
    assert (first != make_model().get_weights()[-1]).all()
    assert all((first == other).all() for other in others)


@checking("error")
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
