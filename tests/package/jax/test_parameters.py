"""A broadcast and a rollback carry every kind of leaf, and leave it the kind that it was."""

import dataclasses
import enum
from contextlib import suppress

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

pytestmark = pytest.mark.min_ranks(2)


@dataclasses.dataclass
class Opaque:
    count: int


def every_kind(number):
    return {
        "array": jnp.full(2, number, jnp.bfloat16),
        "flags": jnp.array([number == 1]),
        "weak": jnp.full(2, number + 0.5),
        "key": jax.random.split(jax.random.key(number, impl="rbg")),
        "old key": jax.random.PRNGKey(number),
        "wide": [np.array([2**40 + number]), np.array(number + 0.1), np.float64(number + 0.1)],
        "texts": np.array(["a" * (number + 1)]),
        "python": (2**70 + number, number + 0.1, number == 1, f"rank {number}", None),
        "function": jax.nn.relu,
        "object": Opaque(number),
    }


def assert_identical(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected)):
        assert type(ours) is type(theirs)
        if isinstance(theirs, jax.Array):
            assert jax.typeof(ours) == jax.typeof(theirs)
        assert getattr(ours, "dtype", None) == getattr(theirs, "dtype", None)
        assert np.all(ours == theirs)


def test_a_broadcast_carries_every_kind_of_leaf(hvd):
    assert_identical(hvd.broadcast_parameters(every_kind(hvd.rank()), 1), every_kind(1))


def test_a_python_float_stays_a_constant_of_the_model(hvd):
    class Scaled(eqx.Module):
        weight: jax.Array
        scale: float

    own = Scaled(jnp.full(2, hvd.rank() + 1.0), 2.0)
    for broadcast in (hvd.broadcast_parameters, eqx.filter_jit(hvd.broadcast_parameters)):
        assert_identical(broadcast(own), Scaled(jnp.full(2, 1.0), 2.0))
    with pytest.raises(Exception, match=r"constants \[0.0\] on rank 0"):
        differing = Scaled(own.weight, float(hvd.rank()))
        jax.block_until_ready(eqx.filter_jit(hvd.broadcast_parameters)(differing))


def test_the_root_may_have_read_other_kinds_of_leaf_from_a_checkpoint(hvd):
    fresh = {"weight": jnp.zeros(2), "step": 0, "best": jnp.zeros(())}
    loaded = {"weight": np.array([0.1, 0.2]), "step": jnp.int32(7), "best": 0.5}
    assert_identical(hvd.broadcast_parameters(fresh if hvd.rank() else loaded), loaded)
    with pytest.raises(hvd.HorovodInternalError, match="Mismatched shape"):
        hvd.broadcast_parameters(jnp.zeros(hvd.rank() + 1))


def test_a_rollback_and_a_sync_carry_every_kind_of_leaf(hvd):
    def without_code(number):
        return {**every_kind(number), "function": None}

    kinds = enum.Enum("Kinds", "A B")
    state = hvd.elastic.JaxState(tree=without_code(hvd.rank()), odd={kinds.A: 1, kinds.B: 2})
    jax.jit(lambda x: x + 1, donate_argnums=0)(state.tree["array"])
    state.tree["wide"][0] += 1
    state.tree["object"].count += 1
    state.odd.clear()
    state.restore()
    assert_identical(state.tree, without_code(hvd.rank()))
    assert len(state.odd) == 2
    state.sync()
    assert_identical(state.tree, without_code(0))
    state = hvd.elastic.JaxState(model=eqx.nn.MLP(2, 1, 9, 1, key=jax.random.key(hvd.rank())))
    state.sync()
    assert state.model(jnp.ones(2)) == eqx.nn.MLP(2, 1, 9, 1, key=jax.random.key(0))(jnp.ones(2))


def test_references_are_written_in_place(hvd):
    reference = jax.new_ref(jnp.full(2, hvd.rank() + 1.0))
    assert hvd.broadcast_parameters({"mean": reference}, 1)["mean"] is reference
    assert reference[...].tolist() == [2, 2]
    reference[0] = hvd.rank() + 5.0
    state = hvd.elastic.JaxState(statistics=[reference])
    reference[1] = 9.0
    state.restore()
    assert reference[...].tolist() == [hvd.rank() + 5, 2]
    state.sync()
    assert state.statistics[0] is reference
    assert reference[...].tolist() == [5, 2]


class Tied(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.first, self.second = nnx.Linear(2, 2, rngs=rngs), nnx.Linear(2, 2, rngs=rngs)
        self.second.kernel = self.first.kernel
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, rows):
        return self.second(self.dropout(self.first(rows)))


def test_a_flax_model_is_broadcast_and_restored_in_place(hvd):
    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: m(jnp.ones((8, 2))).sum())(model))

    def with_optimizer(model, wrap):
        return model, nnx.Optimizer(model, wrap(optax.sgd(0.1, 0.9)), wrt=nnx.Param)

    model, alone = Tied(hvd.rank()), with_optimizer(Tied(0), lambda inner: inner)
    returned = hvd.broadcast_parameters(model)
    assert returned.first.kernel is returned.second.kernel
    ours = with_optimizer(model, hvd.DistributedOptimizer)
    state = hvd.elastic.JaxState(model=model, optimizer=ours[1])
    step(*ours)
    state.commit()
    step(*ours)
    state.restore()
    state.sync()
    step(*ours)
    step(state.model, state.optimizer)
    if hvd.rank() == hvd.size() - 1:  # which spares the others a compilation
        for _ in range(3):
            step(*alone)
    expected = hvd.broadcast(alone[0].second.kernel[...], hvd.size() - 1)
    np.testing.assert_allclose(model.second.kernel[...], expected, 1e-5)


def accumulating(hvd, kind):
    """Both take the mean of two passes."""
    if kind == "MultiSteps":
        return optax.MultiSteps(hvd.DistributedOptimizer(optax.sgd(1.0)), 2)
    options = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    return hvd.DistributedOptimizer(optax.sgd(1.0), **options)


@pytest.mark.parametrize("kind", ["ours", "MultiSteps"])
def test_the_step_after_a_disturbance_between_its_passes_is_the_same(hvd, kind):
    optimizer, own = accumulating(hvd, kind), np.full(2, hvd.rank() + 1.0)
    update, fresh = jax.jit(optimizer.update), optimizer.init(own)
    mean, is_last = (hvd.size() + 1) / 2, hvd.rank() == hvd.size() - 1

    def check(state, first=mean):
        np.testing.assert_allclose(update(own * 10, state)[0], -(first + 10 * mean) / 2)

    halfway = update(own, fresh)[1]
    check(hvd.broadcast_parameters(halfway))
    check(jax.jit(hvd.broadcast_parameters)(halfway))
    check(hvd.broadcast_parameters(fresh if hvd.rank() else jax.device_get(halfway)), first=1)
    state = hvd.elastic.JaxState(optimizer=halfway)
    state.sync()
    check(state.optimizer)
    state = hvd.elastic.JaxState(optimizer=fresh)
    state.optimizer = halfway
    state.commit()
    assert_identical(state.optimizer, halfway)
    for disturb in [state.restore, state.commit, state.check_host_updates]:
        state.optimizer = halfway
        state.on_hosts_updated(0, 0)
        with suppress(hvd.HostsUpdatedInterrupt):
            disturb()
        if is_last:  # which stands for a worker that has been replaced
            state.optimizer = fresh
        state.sync()
        check(state.optimizer)


def test_a_flax_optimizer_may_commit_between_its_passes(hvd):
    model = nnx.List([nnx.Param(jnp.zeros(2))])
    optimizer = nnx.Optimizer(model, accumulating(hvd, "ours"), wrt=nnx.Param)
    grads = jax.tree.map(lambda zeros: zeros + hvd.rank() + 1, nnx.state(model))
    state = hvd.elastic.JaxState(model=model, optimizer=optimizer)
    optimizer.update(model, grads)
    state.commit()
    for _ in range(2):
        optimizer.update(model, grads)
        np.testing.assert_allclose(model[0][...], -(hvd.size() + 1) / 2)
        state.restore()
        state.sync()


def test_ranks_may_commit_at_different_passes(hvd):
    optimizer, own = accumulating(hvd, "ours"), np.full(2, hvd.rank() + 1.0)
    mine = optimizer.init(own) if hvd.rank() else optimizer.update(own, optimizer.init(own))[1]
    state = hvd.elastic.JaxState(optimizer=mine)
    state.commit()
    state.restore()
    assert_identical(state.optimizer, mine)


def test_an_array_keeps_its_sharding(programs):
    source = """
        import jax, numpy as np, hvdbind.jax as hvd
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        jax.config.update("jax_num_cpu_devices", 2)
        hvd.init()
        by_rows = NamedSharding(Mesh(jax.devices(), ["rows"]), PartitionSpec("rows"))
        own = jax.device_put(np.full((2, 3), hvd.rank() + 1.0), by_rows)
        state = hvd.elastic.JaxState(params={"own": own})
        state.restore()
        state.sync()
        for result, value in [
            (hvd.allreduce(own), 1.5),
            (hvd.synchronize(hvd.broadcast_async(own, 1)), 2),
            (hvd.allgather(own * 0), 0),
            (hvd.broadcast_parameters([own])[0], 1),
            (state.params["own"], 1),
        ]:
            assert result.sharding == by_rows and (np.asarray(result) == value).all()
        one_row = hvd.reducescatter(own)
        assert one_row.devices() == own.devices() and one_row.tolist() == [[1.5] * 3]
        """
    programs.job(2, source)
