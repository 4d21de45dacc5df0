"""The replica check where one rank compiles its step and another does not."""

import jax
import numpy as np
import optax
import pytest

from harness.replicas import checking

pytestmark = pytest.mark.min_ranks(2)


@checking("error")
def test_rounding_is_no_alarm_and_a_drift_is_reported_with_its_size(hvd):
    optimizer = hvd.DistributedOptimizer(optax.adamw(0.01))

    def update(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    compiled = jax.jit(update, compiler_options={"xla_backend_optimization_level": 3})
    step, random = update if hvd.rank() else compiled, np.random.default_rng(hvd.rank())

    def train(params, state, steps):
        for _ in range(steps):
            grads = {"bias": random.normal(size=500).astype(np.float32)}
            params, state = jax.block_until_ready(step(params, state, grads))
        return params, state

    params = {"bias": jax.numpy.zeros(500)}
    params, state = train(params, optimizer.init(params), 20)
    assert len(set(hvd.allgather_object(np.asarray(params["bias"]).tobytes()))) == 2
    params["bias"] += 0.003 * (hvd.rank() == 1)
    with pytest.raises(Exception, match=r"replicas differ.*'bias' differs by up to 0\.003,"):
        train(params, state, 30)
