"""Gradients that are not finite, with TensorFlow's tape and with TF1's optimizer."""

import math
import re

import pytest
import tensorflow as tf

from harness.replicas import all_logged, blame, checking_finite

pytestmark = pytest.mark.min_ranks(2)

WAYS = {
    "eager": lambda step: step,
    "graph": tf.function,
    "XLA": tf.function(jit_compile=True),
}
every_way = pytest.mark.parametrize(
    "way", ["eager", "graph", pytest.param("XLA", marks=pytest.mark.native)]
)


def training(hvd, way, with_tape=False, **options):
    """Returns a step that takes the last rank's gradient of `b`, and that variable."""
    weights = [tf.Variable(tf.zeros(3), name=f"{name} {way}".replace(" ", "_")) for name in "ab"]
    optimizer = tf.compat.v1.train.GradientDescentOptimizer(1.0)
    optimizer = optimizer if with_tape else hvd.DistributedOptimizer(optimizer, **options)

    @WAYS[way]
    def step(value):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weights[0] + weights[1] * value)
        tape = hvd.DistributedGradientTape(tape) if with_tape else tape
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))

    is_last = hvd.rank() == hvd.size() - 1
    return lambda value: step(tf.constant(value if is_last else 1.0)), weights[1]


@every_way
def test_one_warning(hvd, way):
    with checking_finite("warn") as messages:
        step, weight = training(hvd, way, with_tape=True)
        for value in (1.0, math.nan, math.inf):
            step(value)
    (message,) = all_logged(hvd, messages)
    assert blame(hvd, weight.name) in message


@every_way
def test_error_comes_before_the_update(hvd, way):
    with checking_finite("error"):
        step, weight = training(hvd, way)
        step(1.0)
        expected = FloatingPointError if way == "eager" else tf.errors.FailedPreconditionError
        with pytest.raises(expected, match=re.escape(blame(hvd, weight.name))):
            step(math.inf)
    assert weight.numpy().tolist() == [-1.0] * 3


@every_way
def test_skip_also_covers_an_overflow_of_the_compression(hvd, way):
    before = hvd.skipped_steps()
    with checking_finite("skip"):
        step, weight = training(hvd, way, compression=hvd.Compression.fp16)
        for value in (1.0, math.nan, 1e6, 1.0):
            step(value)
    assert weight.numpy().tolist() == pytest.approx([-2.0] * 3, abs=1e-2)
    assert hvd.skipped_steps() == before + 2


def test_what_cannot_skip_says_so(hvd):
    with checking_finite("skip"):
        with pytest.raises(ValueError, match="Use a plain tape"):
            hvd.DistributedGradientTape(tf.GradientTape())
        with pytest.raises(ValueError, match="cannot leave a step out"):
            hvd.DistributedOptimizer(tf.compat.v1.train.AdamOptimizer(), op=hvd.Adasum)
