"""optax on N ranks against one process on the combined batch."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from harness.examples import run_example
from harness.inputs import adasum, process_sets
from harness.replicas import checking
from harness.resizing import run_resizing

pytestmark = pytest.mark.min_ranks(2)


def make_params(seed=0):
    random = np.random.default_rng(seed)
    return {"kernel": jnp.array(random.normal(size=(4, 2))), "bias": jnp.zeros(2)}


def batch(ranks, steps):
    rows = [np.random.default_rng([r, s]).normal(size=(3, 6)) for r in ranks for s in steps]
    return np.concatenate(rows)


def loss(params, rows):
    return jnp.mean((jnp.tanh(rows[:, :4] @ params["kernel"] + params["bias"]) - rows[:, 4:]) ** 2)


def train(optimizer, batches, jit=True, params=None):
    def step(params, state, rows):
        updates, state = optimizer.update(jax.grad(loss)(params, rows), state, params)
        return optax.apply_updates(params, updates), state

    params, step = params or make_params(), jax.jit(step) if jit else step
    state = optimizer.init(params)
    for rows in batches:
        params, state = step(params, state, rows)
    return jax.device_get(params)


def once(hvd, function, *arguments):
    """An expected value, which only one rank need compile."""
    return hvd.broadcast_object(None if hvd.rank() else jax.device_get(function(*arguments)))


def assert_same(ours, expected, tolerance=1e-5):
    for key, value in expected.items():
        np.testing.assert_allclose(ours[key], value, tolerance, tolerance)


def clipped_momentum():
    return optax.chain(optax.clip_by_global_norm(0.3), optax.sgd(0.1, 0.9))


@pytest.mark.parametrize("case", ["plain", "mixed", "sum", "fp16", "predivide", "passes"])
def test_training_equals_one_process(hvd, case):
    """An eager update rounds differently from a jitted one, which the replica check would find."""
    is_mixed = case in ("mixed", "passes")
    options = {
        "sum": {"op": hvd.Sum},
        "fp16": {"compression": hvd.Compression.fp16},
        "predivide": {"gradient_predivide_factor": 4.0},
        "passes": {"backward_passes_per_step": 2, "average_aggregated_gradients": True},
    }.get(case, {})
    optimizer = hvd.DistributedOptimizer(clipped_momentum(), **options)
    assert isinstance(optimizer, optax.GradientTransformation)
    with checking("off" if is_mixed else "error"):
        own = [batch([hvd.rank()], [step]) for step in range(4)]
        ours = train(optimizer, own, jit=not (is_mixed and hvd.rank() == 1))
    alone = optax.chain(optax.scale(hvd.size() if case == "sum" else 1), clipped_momentum())
    rounds = np.arange(4).reshape(-1, 2 if case == "passes" else 1)
    expected = once(hvd, train, alone, [batch(range(hvd.size()), steps) for steps in rounds])
    assert_same(ours, expected, 1e-3 if case == "fp16" else 1e-5)


@pytest.mark.parametrize("search", ["zoom", "backtracking"])
def test_a_line_search_sees_the_loss_of_the_combined_batch(hvd, search):
    @partial(jax.jit, static_argnums=0)
    def minimise(wrap, rows):
        linesearch = getattr(optax, f"scale_by_{search}_linesearch")(5)
        optimizer = wrap(optax.chain(optax.sgd(8.0), linesearch))
        params = make_params()
        value, grad = jax.value_and_grad(loss)(params, rows)
        extra = {"value": value, "grad": grad, "value_fn": loss, "rows": rows}
        return optimizer.update(grad, optimizer.init(params), params, **extra)[0]

    ours = minimise(hvd.DistributedOptimizer, batch([hvd.rank()], [0]))
    assert_same(
        ours, once(hvd, minimise, lambda optimizer: optimizer, batch(range(hvd.size()), [0]))
    )


@pytest.mark.parametrize("kind", ["sam", "sophia"])
def test_an_optimizer_that_takes_further_derivatives_gets_those_of_the_combined_batch(hvd, kind):
    @partial(jax.jit, static_argnums=0)
    def update(wrap, rows):
        if kind == "sam":
            inner = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.5), opaque_mode=True)
            extra = {"grad_fn": lambda params, _: jax.grad(loss)(params, rows)}
        else:
            inner = optax.contrib.sophia(0.1, clip_threshold=None, eps=1e-3)
            extra = {"obj_fn": lambda params: loss(params, rows)}
        optimizer, params = wrap(inner), make_params()
        grads = jax.grad(loss)(params, rows)
        return optimizer.update(grads, inner.init(params), params, **extra)[0]

    ours = update(hvd.DistributedOptimizer, batch([hvd.rank()], [0]))
    alone = once(hvd, update, lambda inner: inner, batch(range(hvd.size()), [0]))
    assert_same(ours, alone, 1e-3)


SGD, CLIP, ONLY_BIAS = optax.sgd(0.1, 0.9), optax.clip(0.01), {"kernel": False, "bias": True}
ONLY_KERNEL = {"kernel": True, "bias": False}
RIGHT_NESTINGS = {
    "MultiSteps inside": lambda wrap: wrap(optax.MultiSteps(clipped_momentum(), 2)),
    "MultiSteps outside": lambda wrap: optax.MultiSteps(wrap(clipped_momentum()), 2),
    "first in a chain": lambda wrap: optax.chain(wrap(optax.identity()), CLIP, SGD),
    "after linear steps": lambda wrap: optax.named_chain(
        ("decay", optax.add_decayed_weights(0.1)), ("scale", optax.scale(2)), ("ours", wrap(SGD))
    ),
    "masked": lambda wrap: optax.chain(
        optax.masked(optax.chain(wrap(SGD), CLIP), ONLY_BIAS), optax.masked(wrap(SGD), ONLY_KERNEL)
    ),
    "injected": lambda wrap: optax.inject_hyperparams(lambda rate: wrap(optax.sgd(rate)))(0.1),
}


@pytest.mark.parametrize("nesting", RIGHT_NESTINGS)
def test_optax_may_surround_ours_where_that_equals_one_process(hvd, nesting):
    build = RIGHT_NESTINGS[nesting]
    ours = train(build(hvd.DistributedOptimizer), [batch([hvd.rank()], [s]) for s in range(4)])
    everyone = [batch(range(hvd.size()), [step]) for step in range(4)]
    assert_same(ours, once(hvd, train, build(lambda inner: inner), everyone))


@pytest.mark.parametrize("jit", [False, True])
def test_what_would_act_on_local_gradients_must_go_inside(hvd, jit):
    """Leaves of one shape share the compilations of eager code."""
    ours, params = hvd.DistributedOptimizer(SGD), dict.fromkeys(ONLY_BIAS, jnp.ones(2))
    for outer in [
        optax.chain(optax.clip_by_global_norm(0.3), ours),
        optax.chain(optax.scale_by_adam(), optax.masked(ours, ONLY_BIAS)),
        optax.named_chain(("clip", CLIP), ("ours", ours)),
        optax.apply_if_finite(ours, 5),
        optax.MultiSteps(ours, 2, should_skip_update_fn=optax.skip_not_finite),
    ]:
        with pytest.raises(ValueError, match="Wrap only the outermost optimizer"):
            (jax.jit(outer.update) if jit else outer.update)(params, outer.init(params), params)


def test_a_nan_on_one_rank_makes_every_rank_skip_the_step(hvd):
    own = [batch([hvd.rank()], [step]) for step in range(3)]
    own[1] *= np.nan if hvd.rank() == 1 else 1
    ours = train(hvd.DistributedOptimizer(optax.apply_if_finite(SGD, 5)), own)
    assert_same(ours, once(hvd, train, SGD, [batch(range(hvd.size()), [s]) for s in (0, 2)]))


@pytest.mark.parametrize("passes", [1, 2])
@checking("error")
def test_a_model_with_functions_among_its_leaves_trains(hvd, passes):
    def trained(optimizer, model, batches):
        @eqx.filter_jit
        def step(model, state, rows):
            grads = eqx.filter_grad(lambda m: jnp.mean(jax.vmap(m)(rows) ** 2))(model)
            updates, state = optimizer.update(grads, state, model)
            return eqx.apply_updates(model, updates), state

        state = optimizer.init(model)
        for rows in batches:
            model, state = step(model, state, rows)
        return model.layers[0].weight

    own, roots = (eqx.nn.MLP(6, 1, 3, 1, key=jax.random.key(seed)) for seed in (hvd.rank(), 0))
    options = {"backward_passes_per_step": passes, "average_aggregated_gradients": True}
    optimizer = hvd.DistributedOptimizer(optax.sgd(0.1), **options)
    own_batches = [batch([hvd.rank()], [step]) for step in range(passes)]
    ours = trained(optimizer, hvd.broadcast_parameters(own), own_batches)
    alone = once(hvd, trained, optax.sgd(0.1), roots, [batch(range(hvd.size()), range(passes))])
    np.testing.assert_allclose(ours, alone, 1e-5, 1e-6)


def test_adasum_combines_the_updates(hvd):
    ours = train(
        hvd.DistributedOptimizer(optax.sgd(0.1), op=hvd.Adasum), [batch([hvd.rank()], [0])]
    )
    start = make_params()
    alone = hvd.allgather_object(train(optax.sgd(0.1), [batch([hvd.rank()], [0])]))
    assert_same(ours, {k: v + adasum([own[k] - v for own in alone]) for k, v in start.items()})


@pytest.mark.min_ranks(3)
def test_only_the_members_of_a_process_set_train_together(hvd):
    with process_sets(hvd, [0, 2]) as (pair,):
        optimizer = hvd.DistributedOptimizer(optax.sgd(0.1), process_set=pair)
        ours = train(optimizer, [batch([hvd.rank()], [0])])
        ranks = pair.ranks if pair.included() else [hvd.rank()]
    assert_same(ours, train(optax.sgd(0.1), [batch(ranks, [0])]))


@checking("error")
def test_a_forgotten_broadcast_is_an_error_and_a_broadcast_cures_it(hvd):
    own, rows = make_params(seed=hvd.rank()), [batch([hvd.rank()], [0])]
    with pytest.raises(Exception, match="replicas differ: parameter 'kernel'"):
        train(hvd.DistributedOptimizer(optax.sgd(0.1)), rows * 2, params=own)
    shared, key = hvd.broadcast_parameters((own, jax.random.key(hvd.rank())), root_rank=1)
    assert key == jax.random.key(1)
    ours = train(hvd.DistributedOptimizer(optax.sgd(0.1)), rows, params=shared)
    everyone = [batch(range(hvd.size()), [0])]
    assert_same(ours, once(hvd, train, optax.sgd(0.1), everyone, True, make_params(1)))


def test_the_example(hvd):
    run_example(hvd, "jax_digits.py")


def test_a_jitted_step_follows_a_job_that_grows_replaces_a_worker_and_shrinks(programs):
    """It does so between the passes of a step."""
    source = """
        import jax, jax.numpy as jnp, numpy as np, optax, hvdbind.jax as hvd
        from harness.resizing import SIZES, await_size_of, rows_for
        hvd.init()

        def stepper(optimizer):
            def step(weights, momentum, rows):
                grads = jax.grad(lambda w: jnp.mean((rows @ w - 1) ** 2))(weights)
                updates, momentum = optimizer.update(grads, momentum, weights)
                return weights + updates, momentum
            return jax.jit(step)

        plain = optax.sgd(0.05, 0.9)
        options = {"backward_passes_per_step": 3, "average_aggregated_gradients": True}
        step = stepper(ours := hvd.DistributedOptimizer(plain, **options))
        start = jnp.zeros(4), ours.init(jnp.zeros(4))

        @hvd.elastic.run
        def train(state):
            while state.step < len(SIZES):
                await_size_of(hvd, state, state.step)
                state.values = step(*state.values, rows_for(state.step, hvd.rank(), hvd.size()))
                state.step += 1
                state.commit()

        train(state := hvd.elastic.JaxState(values=start, step=0))
        plain = optax.MultiSteps(plain, 3)
        alone, start = stepper(plain), (jnp.zeros(4), plain.init(jnp.zeros(4)))
        for number in range(len(SIZES)):
            start = alone(*start, rows_for(number, 0, 1))
        np.testing.assert_allclose(state.values[0], start[0], 1e-4)
        print("finished step", state.step)
        """
    assert run_resizing(programs, source).stdout.count("finished step 10") == 2
