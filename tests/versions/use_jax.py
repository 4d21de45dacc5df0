"""The checks of one JAX."""

from functools import partial

import checks
import jax
import jax.numpy as jnp
import optax
from outcomes import IN_CALLBACK, IN_GRAPH, Outcome

import hvdbind.jax as hvd


def check_transformations(own):
    checks.check_blocking(hvd, jax.jit(partial(checks.blocking_collectives, hvd))(own))
    gradient = jax.grad(partial(checks.scaled_sum, hvd))
    checks.check_gradient(gradient(own))
    checks.check_gradient(jax.jit(gradient)(own))

    add, numbers = partial(hvd.allreduce, op=hvd.Sum), jnp.arange(3.0) + hvd.rank()
    checks.same(jax.jit(jax.vmap(add))(numbers), [1, 3, 5])
    checks.same(jax.lax.map(add, numbers), [1, 3, 5])


def check_order():
    """Rank 0 uses one result and rank 1 another, and an eager op follows at once."""

    @jax.jit
    def run(own):
        return [hvd.allreduce(own * factor, op=hvd.Sum) for factor in (1, 10)][hvd.rank()]

    own = jnp.array(hvd.rank() + 1.0)
    queued, eager = run(own), hvd.allreduce(own * 100, op=hvd.Sum)
    checks.same([queued, eager], [[3, 30][hvd.rank()], 300])


def check_what_needs_our_own_effect(own):
    checks.check_gradient(jax.jit(jax.grad(jax.checkpoint(partial(checks.scaled_sum, hvd))))(own))
    try:
        jax.jit(hvd.allreduce)(own[: hvd.rank() + 1]).block_until_ready()
    except jax.errors.JaxRuntimeError as error:
        assert "Mismatched" in str(error)
    else:
        raise AssertionError("Different shapes were reduced.")
    check_order()


def check_training():
    features, targets, weights = checks.own_problem(hvd)
    weights = hvd.broadcast_parameters(weights, 0)
    optimizer = hvd.DistributedOptimizer(optax.sgd(checks.RATE))
    state = optimizer.init(weights)

    @jax.jit
    def step(weights, state):
        gradient = jax.grad(lambda weights: ((features @ weights - targets) ** 2).mean())(weights)
        updates, state = optimizer.update(gradient, state, weights)
        return optax.apply_updates(weights, updates), state

    for _ in range(checks.STEPS):
        weights, state = step(weights, state)
    checks.check_trained(weights)


def check():
    own = jnp.array(checks.own_input(hvd))
    checks.check_eager(hvd, own)
    check_transformations(own)
    check_order()
    check_training()
    is_direct = "callback" not in jax.jit(hvd.allreduce).lower(own).as_text()
    if is_direct:
        check_what_needs_our_own_effect(own)
    return Outcome(f"JAX {jax.__version__}", IN_GRAPH if is_direct else IN_CALLBACK)
