"""Gradients that are not finite, with optax."""

import math
import re

import jax
import jax.numpy as jnp
import optax
import pytest

from harness.replicas import all_logged, blame, checking_finite

pytestmark = pytest.mark.min_ranks(2)
both_ways = pytest.mark.parametrize("is_jitted", [False, True])


def train(hvd, values, is_jitted, inner=None, **options):
    """Each value is the last rank's gradient of `layer/b` in one step. Returns that weight."""
    optimizer = hvd.DistributedOptimizer(inner or optax.sgd(1.0, momentum=0.5), **options)
    params = {"a": jnp.zeros(2), "layer": {"b": jnp.zeros(3)}}

    def step(params, state, value):
        grads = {"a": jnp.ones(2), "layer": {"b": jnp.full(3, value)}}
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), state

    state, step = optimizer.init(params), jax.jit(step) if is_jitted else step
    for value in values:
        own = value if hvd.rank() == hvd.size() - 1 else 1.0
        params, state = jax.block_until_ready(step(params, state, own))
    return params["layer"]["b"].tolist()


@both_ways
def test_one_warning(hvd, is_jitted):
    with checking_finite("warn") as messages:
        train(hvd, [1.0, math.nan, math.inf], is_jitted)
    (message,) = all_logged(hvd, messages)
    assert blame(hvd, "layer/b") in message


@both_ways
def test_error(hvd, is_jitted):
    expected, text = (
        jax.errors.JaxRuntimeError if is_jitted else FloatingPointError,
        blame(hvd, "layer/b"),
    )
    with checking_finite("error"), pytest.raises(expected, match=re.escape(text)):
        train(hvd, [math.inf], is_jitted)
    jax.effects_barrier() if not is_jitted else jax._src.dispatch.runtime_tokens.clear()


@both_ways
def test_skip_keeps_the_optimizers_state_too(hvd, is_jitted):
    before = hvd.skipped_steps()
    with checking_finite("skip"):
        values = [1.0, math.nan, 1e6, 1.0]
        weight = train(hvd, values, is_jitted, compression=hvd.Compression.fp16)
    assert weight == pytest.approx([-2.5] * 3, abs=1e-2) and hvd.skipped_steps() == before + 2


def test_apply_if_finite_is_left_to_its_own_business(hvd):
    with checking_finite("error") as messages:
        inner = optax.apply_if_finite(optax.sgd(1.0), 5)
        assert train(hvd, [math.nan, 1.0], False, inner) == pytest.approx([-1.0] * 3)
    assert not messages
