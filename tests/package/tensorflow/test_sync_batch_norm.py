"""Normalising over all ranks, against one batch norm on the combined batch."""

import numpy as np
import pytest
import tensorflow as tf


@pytest.mark.parametrize("traced", [False, True])
def test_sync_batch_normalization_over_uneven_batches(hvd, fw, traced):
    ends = np.cumsum([0, 3, 0, 1, 4][: hvd.size() + 1])
    own = slice(ends[hvd.rank()], ends[hvd.rank() + 1])
    inputs, weights = np.random.default_rng(0).normal(3, 2, (2, ends[-1], 5, 2)).astype("float32")

    def run(layer, rows):
        tensor = tf.constant(inputs[rows])
        with tf.GradientTape() as tape:
            tape.watch(tensor)
            output = layer(tensor, training=True)
            loss = tf.reduce_sum(output * weights[rows])
        return output, tape.gradient(loss, tensor)

    ours, plain = hvd.SyncBatchNormalization(), tf.keras.layers.BatchNormalization()
    results = tf.function(lambda: run(ours, own))() if traced else run(ours, own)
    for result, expected in zip(results, run(plain, slice(None))):
        fw.check(result, expected[own], 1e-4)
    fw.check(np.stack(ours.get_weights()), plain.get_weights(), 1e-5)
