"""`load_model`, and Keras's forms of the collectives."""

import numpy as np
import pytest

from harness.keras_training import (
    assert_same_weights,
    compiled,
    fit,
    library,
    make_model,
    one_process,
)


def test_load_model_goes_on_where_the_saved_one_stopped(hvd):
    keras, _ = library()
    model, path = make_model(), f"model{hvd.rank()}.keras"
    compiled(hvd.DistributedOptimizer(keras.optimizers.Adam(0.1)), model)
    fit(model, [hvd.rank()])
    model.save(path)
    loaded = hvd.load_model(path)
    fit(loaded, [hvd.rank()])
    assert_same_weights(loaded, one_process(hvd, keras.optimizers.Adam(0.1), epochs=2), 1e-4)


def test_collectives_on_plain_values(hvd):
    rank, size = hvd.rank(), hvd.size()
    assert float(hvd.allreduce(rank + 1.0)) == pytest.approx((size + 1) / 2)
    assert float(hvd.allreduce(rank + 1.0, op=hvd.Max)) == size
    assert np.asarray(hvd.allgather([rank])).tolist() == list(range(size))
    assert int(hvd.broadcast(rank, size - 1)) == size - 1
    assert np.asarray(hvd.reducescatter([1.0] * size, op=hvd.Sum)).tolist() == [size]
