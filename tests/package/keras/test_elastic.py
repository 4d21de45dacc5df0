"""Elastic `fit`, on each backend."""

import pytest

from harness.programs import VARIANTS
from harness.resizing import run_resizing


@pytest.mark.native
def test_fit_follows_a_job_that_grows_replaces_a_worker_and_shrinks(programs, framework):
    """An epoch is one step. A second model trains on two of the ranks, while there are three."""
    source = """
        import os, numpy as np, pytest, hvdbind.keras as hvd
        from harness.keras_training import assert_same_weights, library, make_model
        from harness.resizing import SIZES, await_size_of, rows_for
        keras, pair = library()[0], hvd.ProcessSet([0, 1])
        hvd.init(process_sets=[pair])

        def build(seed, wrap, **options):
            model, second = make_model(seed), make_model(seed)
            model.compile(wrap(keras.optimizers.Adam(0.1)), "mse", **options)
            second.compile(wrap(keras.optimizers.SGD(0.1), process_set=pair), "mse", **options)
            return model, second

        def batch(step, rank, size):
            rows = rows_for(step, rank, size)
            return rows, rows[:, :2] ** 2

        def train_second(*_):
            if hvd.size() > 2:
                second.set_weights(state.second)
                second.train_on_batch(*batch(state.epoch, hvd.rank(), 2))
                state.second = second.get_weights()

        seed = int(os.environ["HVDBIND_WORKER"])
        model, second = build(seed, hvd.DistributedOptimizer)
        state = hvd.elastic.KerasState(model, epoch=0, batch=0, second=second.get_weights())
        callbacks = [
            hvd.callbacks.BroadcastGlobalVariablesCallback(0),
            keras.callbacks.LambdaCallback(
                on_epoch_begin=lambda *_: await_size_of(hvd, state, state.epoch),
                on_epoch_end=train_second,
            ),
            hvd.elastic.UpdateEpochStateCallback(state),
            hvd.elastic.UpdateBatchStateCallback(state),
            hvd.elastic.CommitStateCallback(state),
        ]

        @hvd.elastic.run
        def train(state):
            own = batch(0, hvd.rank(), hvd.size())
            model.fit(*own, epochs=len(SIZES) - state.epoch, callbacks=callbacks, verbose=0)

        train(state)
        second.set_weights(state.second)
        untraced = os.environ["KERAS_BACKEND"] != "jax"  # which is quicker, but for JAX
        alone, second_alone = build(0, lambda optimizer, **_: optimizer, run_eagerly=untraced)
        for step, size in enumerate(SIZES):
            alone.train_on_batch(*batch(0, 0, 1))
            if size > 2:
                second_alone.train_on_batch(*batch(step, 0, 1))
        assert_same_weights(model, alone, 1e-4)
        assert_same_weights(second, second_alone, 1e-4)

        attempts = []

        @hvd.elastic.run
        def drift(state):
            attempts.append(1)
            model.set_weights(make_model(seed).get_weights())
            for step in range(70):
                model.train_on_batch(*batch(step, hvd.rank(), hvd.size()))

        with pytest.raises(Exception, match="The replicas differ"):
            drift(state)
        assert attempts == [1]
        print("finished epoch", state.epoch)
        """
    ran = run_resizing(programs, source, **VARIANTS.get(framework, {}))
    assert ran.stdout.count("finished epoch 10") == 2
