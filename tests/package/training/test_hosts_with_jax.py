"""`sync_hosts_every` with optax. Run it with --engine gloo --ranks 1+2 too."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from harness.local_steps import (
    DILOCO,
    INNER_MOMENTUM,
    LOCAL_SGD,
    RATE,
    Simulation,
    batch,
    bytes_on_the_links,
    gradients,
    host_of,
    initial_weights,
    run_with_a_death,
)
from harness.replicas import checking, checking_finite


class Training:
    def __init__(self, hvd, compiled=True, **options):
        self.rank, self.batches = hvd.rank(), 0
        self.optimizer = hvd.DistributedOptimizer(optax.sgd(RATE, INNER_MOMENTUM), **options)
        self.params = list(map(jnp.asarray, initial_weights()))
        self.state = self.optimizer.init(self.params)
        wrap = (lambda f: jax.jit(f, donate_argnums=(0, 1))) if compiled else (lambda f: f)
        self._step, self._sync = wrap(self._update), wrap(self.optimizer.sync_hosts)

    def _update(self, params, state, x, y):
        grads = jax.grad(lambda w: jnp.mean((x @ w[0] + w[1] - y) ** 2))(params)
        updates, state = self.optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def train(self, batches, scale=1.0):
        for _ in range(batches):
            x, y = batch(self.batches, self.rank)
            stepped = self._step(self.params, self.state, x * scale, y)
            self.params, self.state = jax.block_until_ready(stepped)
            self.batches += 1
        return self.params

    def sync_hosts(self):
        self.params, self.state = jax.block_until_ready(self._sync(self.params, self.state))
        return self.params


@pytest.mark.parametrize(
    ("options", "compiled"), [(LOCAL_SGD, False), (DILOCO, True)], ids=["local", "diloco"]
)
@checking("error")
def test_it_follows_the_simulation(hvd, slots, options, compiled):
    ours, expected, rank = (
        Training(hvd, compiled, **options),
        Simulation(slots, **options),
        hvd.rank(),
    )
    # As from a checkpoint, after the optimizer's state was made and then between two rounds.
    for seed, steps in [(1, 6), (2, 4)]:
        ours.params = list(map(jnp.asarray, initial_weights(seed)))
        expected.load(initial_weights(seed))
        for _ in range(steps):
            expected.train(1).check(ours.train(1), rank)
    for _ in range(2):  # of which the second finds nothing to do
        expected.sync_hosts().check(ours.sync_hosts(), rank)
    assert len(set(hvd.allgather_object(np.asarray(ours.params[0]).tobytes()))) == 1
    expected.train(2).check(ours.train(2), rank)
    ours.params, ours.state = pickle.loads(pickle.dumps((ours.params, ours.state)))
    expected.train(2).check(ours.train(2), rank)


def test_with_every_step_it_is_ordinary_training(hvd):
    ours, ordinary = Training(hvd, sync_hosts_every=1), Training(hvd)
    expected = Simulation([hvd.size()]).train(5)
    expected.check(ours.train(5), 0)
    ordinary.train(5)
    expected.check(ordinary.sync_hosts(), 0)


def test_passes_and_compression(hvd, slots):
    ours = Training(hvd, backward_passes_per_step=2, compression=hvd.Compression.fp16, **DILOCO)
    expected = Simulation(slots, passes=2, **DILOCO)
    expected.train(4).check(ours.train(8), hvd.rank(), 1e-2)
    expected.sync_hosts().check(ours.sync_hosts(), hvd.rank(), 1e-2)


@checking_finite("skip")
def test_a_step_that_one_host_skips_still_counts(hvd, slots):
    ours, expected = Training(hvd, **DILOCO), Simulation(slots, **DILOCO)
    ours.train(2)
    ours.train(1, scale=np.nan if hvd.rank() == hvd.size() - 1 else 1.0)
    expected.train(2).train(1, skipping=[len(slots) - 1]).check(ours.params, hvd.rank())
    expected.train(3).check(ours.train(3), hvd.rank())


def test_parameters_of_every_kind(hvd):
    optimizer = hvd.DistributedOptimizer(optax.sgd(0.5), sync_hosts_every=2, outer_lr=0.5)
    params = {"half": jnp.ones(2, "bfloat16"), "z": jnp.ones((), "complex64"), "no": None}
    params |= {"number": 1.0, "empty": jnp.ones(0)}

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.tree.map(jnp.ones_like, params), state, params)
        return optax.apply_updates(params, updates), state

    params, _ = step(*step(params, optimizer.init(params)))
    assert params["half"].dtype == "bfloat16"
    assert [value for leaf in jax.tree.leaves(params) for value in leaf.ravel()] == [0.5] * 4


def test_flax_nnx(hvd, slots):
    nnx = pytest.importorskip("flax.nnx")
    model, transformation = nnx.Linear(4, 2, rngs=nnx.Rngs(0)), Training(hvd, **DILOCO).optimizer
    model.kernel[...], model.bias[...] = initial_weights()
    optimizer = nnx.Optimizer(model, transformation, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x, y):
        optimizer.update(model, nnx.grad(lambda m: jnp.mean((m(x) - y) ** 2))(model))

    for number in range(4):
        step(model, optimizer, *batch(number, hvd.rank()))
    transformation.sync_hosts(nnx.state(model, nnx.Param), optimizer.opt_state)
    step(model, optimizer, *batch(4, hvd.rank()))
    expected = Simulation(slots, **DILOCO).train(4).sync_hosts().train(1)
    expected.check([model.kernel[...], model.bias[...]], hvd.rank())


def test_what_is_refused(hvd):
    with pytest.raises(ValueError, match=r"op=Adasum\. Use hvd\.Average"):
        Training(hvd, op=hvd.Adasum, **DILOCO)
    with pytest.raises(ValueError, match="cannot go with a process_set"):
        Training(hvd, process_set=hvd.ProcessSet([0]), **DILOCO)
    ours = Training(hvd, **DILOCO)
    grads = gradients(initial_weights(), 0, [0])
    with pytest.raises(ValueError, match=r"call update\(grads, state, params\)"):
        ours.optimizer.update(grads, ours.state)
    chained = optax.chain(ours.optimizer, optax.scale(2))
    with pytest.raises(ValueError, match=r"chain is outside .* last word"):
        chained.update(grads, chained.init(ours.params), ours.params)


@pytest.mark.min_ranks(2)
def test_join_is_refused_when_it_is_first_seen(hvd):
    ours = Training(hvd, compiled=False, **DILOCO)
    if hvd.rank() < hvd.size() - 1:
        with pytest.raises(hvd.HorovodInternalError, match=r"called join\(\) while others"):
            ours.train(3)
        assert ours.batches == (0 if hvd.rank() >= hvd.size() - hvd.local_size() else 2)
    hvd.join()


@checking("error")
def test_hosts_that_are_out_of_step_or_apart(hvd, slots):
    if len(slots) == 1:
        pytest.skip("there is one host")
    is_first = host_of(hvd.rank(), slots) == 0
    ours = Training(hvd, compiled=False, **DILOCO)
    ours.train(2)
    with pytest.raises(hvd.HorovodInternalError, match=r"numbers of steps: 3 on .* and 2 on"):
        ours.train(1) if is_first else ours.sync_hosts()
    ours = Training(hvd, compiled=False, **DILOCO)
    ours.train(3)
    ours.params[1] += 0.5 * is_first
    with pytest.raises(hvd.HorovodInternalError, match=r"replicas differ.* by up to 0\.5,"):
        ours.train(3)


@pytest.mark.engines("gloo")
def test_the_bytes_on_the_link_fall(hvd, slots):
    if len(slots) == 1:
        pytest.skip("there is no link")
    every, grads = 8, np.random.default_rng(hvd.rank()).normal(size=200_000).astype("float32")

    def train(**options):
        optimizer = hvd.DistributedOptimizer(optax.sgd(0.1), **options)

        @jax.jit
        def step(params, state):
            updates, state = optimizer.update(grads, state, params)
            return params + updates, state

        carried = jnp.ones_like(grads), optimizer.init(grads)
        for _ in range(3 * every):
            carried = jax.block_until_ready(step(*carried))

    ordinary = bytes_on_the_links(hvd, train)
    local = bytes_on_the_links(hvd, lambda: train(**{**DILOCO, "sync_hosts_every": every}))
    assert 0.9 * every <= ordinary / local <= 1.1 * every


@pytest.mark.parametrize("resuming", [False, True])
def test_a_commit_keeps_the_round(programs, request, resuming):
    if programs.engine == "mpi" and not resuming:
        pytest.skip("an elastic job needs Gloo")
    source = """
        import jax, optax, hvdbind.jax as hvd
        from harness.elastic import die_if_due
        from harness.local_steps import *
        hvd.init()
        optimizer = hvd.DistributedOptimizer(optax.sgd(RATE, INNER_MOMENTUM), **DILOCO)
        params = jax.device_put(initial_weights())
        state = hvd.elastic.JaxState(params=params, inner=optimizer.init(params), step=0)
        update = jax.jit(optimizer.update)

        @hvd.elastic.run
        def train(state):
            first = state.step
            while state.step < 8:
                die_if_due(state.step)
                grads = gradients(state.params, state.step, [hvd.rank()])
                updates, state.inner = update(grads, state.inner, state.params)
                state.params = optax.apply_updates(state.params, updates)
                state.step += 1
                state.commit()
            return optimizer.sync_hosts(state.params, state.inner)[0], first

        check_survivor(hvd, *train(state))
        """
    run_with_a_death(programs, request, source, resuming)
