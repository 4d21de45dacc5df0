"""Gradients that are not finite, in `fit`. A loss scaler anywhere counts, so each job is new."""

import pytest

from harness.programs import VARIANTS

SOURCE = """
    import os, numpy as np, hvdbind.keras as hvd
    from harness.keras_training import library
    from harness.replicas import all_logged, checking_finite
    keras, _ = library()
    hvd.init()

    def fit(wrap=lambda optimizer: optimizer):
        "Three batches, of which the last rank's second has a NaN. Returns the only weight."
        layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros", name="only")
        model = keras.Sequential([keras.Input([1]), layer])
        optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(0.25, momentum=0.5))
        model.compile(wrap(optimizer), "mse")
        x = np.array([[1.0], [np.nan if hvd.rank() else 1.0], [1.0]], np.float32)
        model.fit(x, np.full((3, 1), 1.0 + 2 * hvd.rank()), 1, shuffle=False, verbose=0)
        return model.get_weights()[0].item()

    AFTER_TWO_STEPS = 2.0  # the velocity is 1, and then 0.5 + 0.5
    with checking_finite("warn") as messages:
        assert np.isnan(fit())
    (message,) = all_logged(hvd, messages)
    assert "only/kernel" in message and "on rank 1 (host" in message and "So is" not in message
    with checking_finite("skip"):
        assert fit() == AFTER_TWO_STEPS and hvd.skipped_steps() == 1
    with checking_finite("error") as messages:
        assert fit(keras.mixed_precision.LossScaleOptimizer) == AFTER_TWO_STEPS and not messages
    """


@pytest.mark.preloaded(None)
def test_warn_skip_and_a_loss_scaler(programs, framework):
    programs.job(2, SOURCE, **VARIANTS.get(framework, {}))
