"""`hvdbind.numpy.elastic`."""

import numpy as np


def test_a_state_is_synced_by_run_and_returns_to_its_commit(hvd):
    state = hvd.elastic.NumPyState(
        weights=np.full(2, hvd.rank() + 1.0), random=np.random.default_rng(hvd.rank())
    )

    @hvd.elastic.run
    def train(state):
        state.weights += 1
        state.commit()
        state.weights += state.random.random()
        state.restore()
        return state.weights.tolist(), state.random.random()

    assert train(state) == ([2, 2], np.random.default_rng(0).random())
