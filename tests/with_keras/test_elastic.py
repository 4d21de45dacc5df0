"""Elastic `fit`, on each backend."""

import pytest

from harness.programs import HVDRUN, VARIANTS


@pytest.mark.native
def test_fit_goes_on_with_a_new_worker(programs, framework):
    """All ranks have the same batch, so the result must be that of one undisturbed process."""
    source = """
        import os, numpy as np, hvdbind.keras as hvd
        from harness.elastic import die_if_due
        from hvdbind.keras.library import keras
        hvd.init()

        def build(seed, wrap):
            keras.utils.set_random_seed(seed)
            model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
            model.compile(wrap(keras.optimizers.Adam(0.1)), "mse")
            return model

        x, y = np.eye(3, dtype="float32"), np.arange(3, dtype="float32")
        model = build(int(os.environ["HVDBIND_WORKER"]), hvd.DistributedOptimizer)
        state = hvd.elastic.KerasState(model, epoch=0, batch=0)
        callbacks = [
            keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: die_if_due(state.epoch)),
            hvd.elastic.UpdateEpochStateCallback(state),
            hvd.elastic.UpdateBatchStateCallback(state),
            hvd.elastic.CommitStateCallback(state),
        ]

        @hvd.elastic.run
        def train(state):
            model.fit(x, y, epochs=5 - state.epoch, callbacks=callbacks, verbose=0)

        train(state)
        alone = build(0, lambda optimizer: optimizer)
        alone.fit(x, y, epochs=5, verbose=0)
        np.testing.assert_allclose(model.get_weights()[0], alone.get_weights()[0], atol=1e-5)
        print("finished epoch", state.epoch)
        """
    flags = ["-np", "2", "--min-np", "2", "--blacklist-cooldown-range", "0", "0"]
    command = [*HVDRUN, *flags, *programs.script(source)]
    ran = programs.run(command, DEATHS="0@2", **VARIANTS.get(framework, {}))
    assert ran.stdout.count("finished epoch 5") == 2
