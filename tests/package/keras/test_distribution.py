"""A wrapped optimizer in a program's own loop, and in the hands of clients."""

import numpy as np
import pytest

from harness.inputs import total
from harness.keras_training import library


def on_tensorflow(keras_2_only=False):
    keras, is_3 = library()
    if keras.backend.backend() != "tensorflow" or (keras_2_only and is_3):
        pytest.skip("this Keras or backend lacks it")
    import tensorflow as tf

    import hvdbind.tensorflow as on_tf

    return keras, tf, on_tf


def new_weight(value=0.0):
    keras, tf, _ = on_tensorflow()
    return (keras if library()[1] else tf).Variable(value)


def taped(tf, weight, slope):
    with tf.GradientTape() as tape:
        loss = weight * slope
    return tape, loss


def test_gradients_are_reduced_once_from_either_kind_of_tape(hvd):
    keras, tf, on_tf = on_tensorflow()
    for wrap in [lambda tape: tape, lambda tape: on_tf.DistributedGradientTape(tape, op=hvd.Sum)]:
        weight = new_weight()
        optimizer = on_tf.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)
        tape, loss = taped(tf, weight, hvd.rank() + 1.0)
        optimizer.apply_gradients(zip(wrap(tape).gradient(loss, [weight]), [weight]))
        assert weight.numpy() == -total(hvd)


@pytest.mark.parametrize("tracing", ["none", "whole", "parts"])
def test_computed_gradients_may_be_edited_or_dropped_for_those_of_a_tape(hvd, tracing):
    keras, tf, _ = on_tensorflow(keras_2_only=True)
    weight, slope = tf.Variable(0.0), tf.constant(hvd.rank() + 1.0)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)
    whole, part = (tf.function if tracing == kind else lambda f: f for kind in ["whole", "parts"])

    @part
    def compute(slope):
        tape, loss = taped(tf, weight, slope)
        return optimizer.compute_gradients(loss, [weight], tape)[0][0]

    @part
    def apply(grad):
        optimizer.apply_gradients([(grad, weight)])

    def from_a_tape(slope):
        tape, loss = taped(tf, weight, slope)
        apply(tape.gradient(loss, weight))

    whole(lambda slope: apply(2 * compute(slope)))(slope)
    assert weight.numpy() == -2 * total(hvd)
    whole(compute)(slope)
    for steps in (3, 4):
        whole(from_a_tape)(slope)
        assert weight.numpy() == -steps * total(hvd)


def test_clients_find_horovods_name_on_a_wrapped_optimizer(hvd):
    optimizer = hvd.DistributedOptimizer(library()[0].optimizers.SGD())
    assert "horovod._keras" in str(optimizer) and optimizer.__module__.startswith("horovod")


@pytest.mark.parametrize("client_first", [False, True])
def test_a_client_that_replaces_the_optimizers_method_still_reduces(hvd, client_first):
    """TF Recommenders Addons does so, with a function that calls Keras's own and not ours."""
    keras, is_3 = library()
    optimizer, name = keras.optimizers.SGD(1.0), "apply" if is_3 else "apply_gradients"
    plain = getattr(optimizer, name)
    if not client_first:
        hvd.DistributedOptimizer(optimizer, op=hvd.Sum)
    setattr(optimizer, name, plain)
    if client_first:
        hvd.DistributedOptimizer(optimizer, op=hvd.Sum)
    layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input([1]), layer])
    model.compile(optimizer, "mae", run_eagerly=client_first)
    model.train_on_batch(np.full((1, 1), hvd.rank() + 1.0), np.full((1, 1), -99.0))
    assert model.get_weights()[0].item() == -total(hvd)


def test_the_rows_of_a_dynamic_embedding_stay_on_their_rank(hvd):
    keras, tf, _ = on_tensorflow(keras_2_only=True)
    dense, rows = tf.Variable(0.0), tf.Variable([0.0] * (hvd.rank() + 1))
    rows.__class__ = type("TrainableWrapper", (type(rows),), {})
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)
    optimizer.minimize(lambda: (dense + tf.reduce_sum(rows)) * (hvd.rank() + 1), [dense, rows])
    assert dense.numpy() == -total(hvd)
    np.testing.assert_allclose(rows, -(hvd.rank() + 1) / hvd.size(), 1e-6)


@pytest.mark.parametrize("passes", [1, 2])
def test_an_optimizer_of_the_programs_own_in_a_function(hvd, passes):
    """AutoGraph must convert its `if`, and none of our code."""
    keras, tf, _ = on_tensorflow()

    class Capped(keras.optimizers.SGD):
        def apply_gradients(self, grads_and_vars):
            ((grad, variable),) = grads_and_vars
            if grad > 100:
                grad = tf.constant(100.0)
            return super().apply_gradients([(grad, variable)])

    weight = new_weight()
    optimizer = hvd.DistributedOptimizer(Capped(1.0), op=hvd.Sum, backward_passes_per_step=passes)
    optimizer.build([weight])
    step = tf.function(lambda grad: optimizer.apply_gradients([(grad, weight)]))
    for _ in range(passes):
        step(tf.constant(hvd.rank() + 1.0))
    assert weight.numpy() == -passes * total(hvd)


def stepping(tf, traced):
    return tf.function if traced else lambda function: function


@pytest.mark.parametrize("traced", [False, True])
def test_a_local_gradient_that_is_alike_on_all_ranks_is_summed(hvd, traced):
    keras, tf, on_tf = on_tensorflow()
    weight = new_weight()
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.5), op=hvd.Sum)

    @stepping(tf, traced)
    def step(slope):
        tape, loss = taped(tf, weight, slope)
        if library()[1]:
            on_tf.DistributedGradientTape(tape, op=hvd.Sum).gradient(loss, [weight])
        else:
            optimizer.compute_gradients(loss, [weight], tape)
        tape, loss = taped(tf, weight, slope)
        optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])

    step(tf.constant(3.0))
    assert weight.numpy() == -1.5 * hvd.size()


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(("op", "passes"), [("Sum", 1), ("Sum", 2), ("Average", 1)])
def test_a_distributed_tapes_gradients_may_be_edited(hvd, traced, op, passes):
    """Beside them are one from a plain tape, and one that the tape has kept local and scaled."""
    keras, tf, on_tf = on_tensorflow()
    weights = _, local, _, plain = [new_weight() for _ in range(4)]
    options = {"op": getattr(hvd, op), "backward_passes_per_step": passes}
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), **options)

    @stepping(tf, traced)
    def step(slope, factor):
        with on_tf.DistributedGradientTape(tf.GradientTape(), op=options["op"]) as tape:
            loss = sum(weights[:3], 0.0) * slope
        tape.register_local_source(local)
        grads = tape.gradient(loss, weights[:3])
        tape, loss = taped(tf, plain, slope)
        grads = [grads[0] * factor, grads[1] * 2, grads[2], tape.gradient(loss, plain)]
        optimizer.apply_gradients(zip(grads, weights))

    for _ in range(2 * passes):
        step(tf.constant(hvd.rank() + 1.0), tf.constant(4.0))
    reduced, own = total(hvd) / (1 if op == "Sum" else hvd.size()), (hvd.rank() + 1) / hvd.size()
    expected = -2 * passes * np.array([4 * reduced, 2 * own, reduced, reduced])
    np.testing.assert_allclose([weight.numpy() for weight in weights], expected, 1e-6)


@pytest.mark.min_ranks(2)
@pytest.mark.parametrize("op", ["Sum", "Average"])
def test_an_edited_gradient_that_either_tape_may_have_given(hvd, op):
    keras, tf, on_tf = on_tensorflow()
    weight, op = new_weight(), getattr(hvd, op)
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=op)

    def step(slope):
        tape, loss = taped(tf, weight, slope)
        on_tf.DistributedGradientTape(tape, op=op).gradient(loss, weight)
        tape, loss = taped(tf, weight, slope)
        optimizer.apply_gradients([(tf.minimum(tape.gradient(loss, weight), 9.0), weight)])

    step(hvd.rank() + 1.0)  # they differ, and so are local
    if op == hvd.Sum:
        with pytest.raises(tf.errors.InvalidArgumentError, match="whether these gradients are"):
            step(3.0)
    tf.function(step)(tf.constant(3.0))  # the graph shows it
    assert weight.numpy() == -(total(hvd) + 3 * hvd.size()) / (1 if op == hvd.Sum else hvd.size())


@pytest.mark.parametrize("traced", [False, True])
def test_gradients_that_were_summed_by_hand(hvd, traced):
    keras, tf, on_tf = on_tensorflow()
    weight = new_weight()
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), op=hvd.Sum)

    @stepping(tf, traced)
    def step(slope):
        tape, loss = taped(tf, weight, slope)
        grad = on_tf.allreduce(tape.gradient(loss, weight), op=hvd.Sum)
        optimizer.apply_gradients([(grad, weight)])
        tape, loss = taped(tf, weight, slope)
        grad = tape.gradient(loss, weight) / on_tf.allreduce(slope, op=hvd.Sum)
        optimizer.apply_gradients([(grad, weight)])

    step(tf.constant(hvd.rank() + 1.0))
    np.testing.assert_allclose(weight.numpy(), -total(hvd) - 1, 1e-6)


@pytest.mark.parametrize("passes", [1, 2])
def test_a_client_that_registers_local_variables_as_the_optimizer_reduces(hvd, passes):
    """Merlin's distributed-embeddings does so, through two of Horovod's private methods."""
    keras, tf, _ = on_tensorflow()
    weights = shared, table = new_weight(), new_weight()
    sgd = keras.optimizers.SGD(1.0)
    optimizer = hvd.DistributedOptimizer(sgd, backward_passes_per_step=passes)
    outer, inner = optimizer._allreduce, optimizer._allreduce_grads

    def registering(grads, variables):
        optimizer.register_local_var(table)
        return outer(grads, variables)

    optimizer._allreduce = registering
    optimizer._allreduce_grads = lambda grads, variables: inner(
        [2 * grad for grad in grads], variables, use_generic_names=True
    )

    @tf.function
    def step(slope):
        tape, loss = taped(tf, table, slope)
        optimizer.apply_gradients(zip([slope, tape.gradient(loss, table)], weights))

    for _ in range(passes):
        step(tf.constant(hvd.rank() + 1.0))
    expected = -passes / hvd.size() * np.array([2 * total(hvd), hvd.rank() + 1])
    np.testing.assert_allclose([shared.numpy(), table.numpy()], expected, 1e-6)
