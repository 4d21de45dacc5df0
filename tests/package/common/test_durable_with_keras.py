"""A KerasState on disk."""

import pytest

from harness.durable import interrupt_and_resume
from harness.programs import VARIANTS

SOURCE = """
    import hvdbind.keras as hvd
    from harness.durable import end_if_due
    from harness.keras_training import assert_same_weights, compiled, fit, library, one_process
    keras, _ = library()
    hvd.init()
    model = compiled(hvd.DistributedOptimizer(keras.optimizers.Adam(0.1)))
    state, batches = hvd.elastic.KerasState(model, batch=0, epoch=0), []

    def note(batch, logs):
        batches.append(batch)
        end_if_due(len(batches))

    @hvd.elastic.run
    def train(state):
        callbacks = [
            keras.callbacks.LambdaCallback(on_batch_end=note),
            hvd.elastic.CommitStateCallback(state),
            hvd.elastic.UpdateBatchStateCallback(state),
            hvd.elastic.UpdateEpochStateCallback(state),
        ]
        fit(model, [hvd.rank()], initial_epoch=state.epoch, epochs=2, callbacks=callbacks)

    train(state)
    assert_same_weights(model, one_process(hvd, keras.optimizers.Adam(0.1), epochs=2), 1e-4)
    print(batches)
    """


@pytest.mark.preloaded(None)
def test_fit_goes_on_after_the_last_batch_that_was_committed(programs, framework):
    resumed = interrupt_and_resume(programs, SOURCE, (2, 2), **VARIANTS.get(framework, {}))
    assert resumed.count("[3, 0, 1, 2, 3]") == 2
