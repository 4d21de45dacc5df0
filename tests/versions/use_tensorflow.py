"""The checks of one TensorFlow, and of the Keras 2 that belongs to it."""

import sys

import checks
import keras_fit
import tensorflow as tf
from outcomes import IN_GRAPH, REFUSED, Outcome

import hvdbind.tensorflow as hvd
import hvdbind.tensorflow.keras as hvd_keras


def save_compiled(folder):
    """Returns the refusal, if there is one."""
    module, spec = tf.Module(), tf.TensorSpec([None, None])
    module.run = tf.function(lambda own: hvd.allgather(own), [spec], jit_compile=True)
    try:
        module.run.get_concrete_function()
    except ValueError as error:
        return str(error).split("ValueError: ")[-1].strip()
    tf.saved_model.save(module, folder)
    return None


def check_saved():
    """Rank 1 has compiled nothing, like a program that only opens a model."""
    refusal = hvd.broadcast_object(save_compiled("saved") if hvd.rank() == 0 else None)
    if not refusal:
        checks.same(tf.saved_model.load("saved").run([[hvd.rank() + 1.0]]), [[1], [2]])
    return refusal


def check_graph(own, jit_compile):
    @tf.function(jit_compile=jit_compile, autograph=False)
    def run(own):
        with tf.GradientTape() as tape:
            tape.watch(own)
            loss = checks.scaled_sum(hvd, own)
        return checks.blocking_collectives(hvd, own), tape.gradient(loss, own)

    results, gradient = run(own)
    checks.check_blocking(hvd, results)
    checks.check_gradient(gradient)


def check_order():
    """Each rank has work before another op, and ignores the result that its peer uses."""

    def late(value):
        matrix = tf.fill([64, 64], value)
        return value + tf.cast(tf.reduce_max(tf.tanh(matrix @ matrix @ matrix)) > 2, tf.float32)

    @tf.function(jit_compile=True, autograph=False)
    def run(own):
        values = [late(own), own * 10] if hvd.rank() else [own, late(own * 10)]
        return [hvd.allreduce(value, op=hvd.Sum) for value in values][hvd.rank()]

    for _ in range(5):
        checks.same(run(tf.constant(hvd.rank() + 1.0)), [3, 30][hvd.rank()])


def check_training(jit_compile):
    features, targets, first = checks.own_problem(hvd)
    weights = tf.Variable(first)
    hvd.broadcast_variables([weights], 0)

    @tf.function(jit_compile=jit_compile)
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((features @ weights - targets) ** 2)
        (gradient,) = hvd.DistributedGradientTape(tape).gradient(loss, [weights])
        weights.assign_sub(checks.RATE * gradient)

    for _ in range(checks.STEPS):
        step()
    checks.check_trained(weights.numpy())


def check():
    own = tf.constant(checks.own_input(hvd))
    checks.check_eager(hvd, own)
    check_graph(own, jit_compile=False)
    refusal = check_saved()
    if not refusal:
        check_graph(own, jit_compile=True)
        check_order()
    check_training(jit_compile=not refusal)
    keras_fit.check_training(hvd_keras, tf.keras, jit_compile=False)
    keras = sys.modules[tf.keras.Model.__module__.split(".")[0]]
    versions = f"TensorFlow {tf.__version__}, {keras.__name__} {keras.__version__}"
    return Outcome(versions, REFUSED, refusal) if refusal else Outcome(versions, IN_GRAPH)
