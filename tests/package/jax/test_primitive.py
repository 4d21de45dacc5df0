"""Collectives under JAX's transformations. `jit_on_some` leaves rank 1 eager."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from harness.inputs import dtypes, everyone, process_sets, total

pytestmark = pytest.mark.min_ranks(2)


def jit_on_some(hvd, function):
    return function if hvd.rank() == 1 else jax.jit(function)


def busy(value, amount):
    """The same value, after work that XLA could put behind a later op."""
    start = jnp.full((256, 256), jnp.sum(value), jnp.float32)
    matrix = jax.lax.fori_loop(0, amount, lambda _, m: jnp.tanh(m @ m), start)
    return value + (jnp.tanh(matrix).max() > 2)


def test_every_collective_and_dtype_on_a_pytree(hvd, fw):
    rank, size = hvd.rank(), hvd.size()
    inputs = {dtype: everyone(hvd, (size, 3), dtype) for dtype in dtypes(hvd, fw)}

    def run(tree):
        hvd.barrier()
        return (
            hvd.allreduce(tree, op=hvd.Sum),
            hvd.reducescatter(tree, op=hvd.Sum),
            hvd.allgather(jax.tree.map(jnp.transpose, tree)),
            hvd.broadcast(tree, size - 1),
            jax.tree.map(hvd.alltoall, tree),
        )

    trees = jit_on_some(hvd, run)({key: fw.tensor(own[rank], key) for key, own in inputs.items()})
    for dtype, values in inputs.items():
        summed, gathered = values.sum(0).astype(values.dtype), np.concatenate(values.swapaxes(1, 2))
        expected = [summed, summed[rank : rank + 1], gathered, values[-1], values[:, rank]]
        for tree, wanted in zip(trees, expected):
            fw.check(tree[dtype], wanted)


def test_no_op_is_dropped_merged_or_moved(hvd, fw):
    rank, summed = hvd.rank(), total(hvd)

    def run(own):
        first = hvd.allreduce(busy(own, 20 * (rank == 0)), op=hvd.Sum)
        hvd.allreduce(own * 100, op=hvd.Sum)
        second = hvd.allreduce(own * 10, op=hvd.Sum)
        twins = [hvd.allreduce(own, op=hvd.Sum) for _ in range(2)]

        def body(so_far, step):
            odd = jax.lax.cond(
                step % 2, lambda: hvd.allreduce(own * step, op=hvd.Sum), lambda: own * 0
            )
            return so_far + odd, None

        looped, _ = jax.lax.scan(body, own * 0, jnp.arange(5))
        return jnp.stack([first, second, twins[rank % 2], looped])

    function = jit_on_some(hvd, run)
    for _ in range(3):
        fw.check(function(jnp.float32(rank + 1)), np.array([1, 10, 1, 4]) * summed)


@pytest.mark.parametrize("remat", [False, True])
def test_gradients_by_hand(hvd, fw, remat):
    wrap = jax.checkpoint if remat else lambda function: function
    rank, size, summed = hvd.rank(), hvd.size(), total(hvd)
    weights = np.arange(size) + 1.0
    cases = [
        (lambda t: hvd.allreduce(t, op=hvd.Sum, prescale_factor=2.0), [2 * summed] * (size + 1)),
        (lambda t: hvd.grouped_allreduce([t, t * 5])[0], [summed / size] * (size + 1)),
        (lambda t: hvd.broadcast(t, 0), [0 if rank else summed] * (size + 1)),
        (hvd.allgather, [summed] * (size + 1)),
        (lambda t: hvd.alltoall(t[:size]), [*weights, 0]),
        (hvd.reducescatter, np.array([1, *weights]) / size),
    ]
    for collective, expected in cases:
        gradient = jax.grad(wrap(lambda t, op=collective: op(t).sum() * (rank + 1)))
        fw.check(jit_on_some(hvd, gradient)(jnp.ones((size + 1, 2)))[:, 0], expected, 1e-12)


def test_a_gradient_through_a_scan_and_a_second_derivative(hvd, fw):
    def twice(x):
        return jax.lax.scan(lambda y, _: (hvd.allreduce(y**2), None), x, length=2)[0]

    fw.check(jit_on_some(hvd, jax.grad(twice))(2.0), 32)
    fw.check(jit_on_some(hvd, jax.grad(jax.grad(lambda x: hvd.allreduce(x**3))))(2.0), 12)
    own, mean_square = hvd.rank() + 1.0, np.mean((np.arange(hvd.size()) + 1.0) ** 2)
    fw.check(jit_on_some(hvd, jax.grad(twice))(own), 4 * own * mean_square, 1e-12)
    second = jax.grad(jax.grad(lambda x: hvd.allreduce(x**3, op=hvd.Sum)))
    fw.check(jit_on_some(hvd, second)(own), 6 * own * hvd.size())
    with pytest.raises(NotImplementedError, match="Max has no derivative"):
        jax.grad(lambda x: hvd.allreduce(x, op=hvd.Max))(1.0)


def test_vmap_equals_a_loop_wherever_each_rank_has_the_batch(hvd, fw):
    rank, size = hvd.rank(), hvd.size()
    values, axis = everyone(hvd, (4, size, 2)), rank % 3

    def run(x):
        moved = hvd.allgather(x), hvd.alltoall(x), hvd.broadcast(x, 0)
        return hvd.allreduce(x, op=hvd.Sum), hvd.reducescatter(x, op=hvd.Sum), *moved

    results = jit_on_some(hvd, jax.vmap(run, axis))(jnp.moveaxis(values[rank], 0, axis))
    summed, by_example = values.sum(0), values.swapaxes(0, 1)
    moved = [by_example.reshape(4, -1, 2), by_example[:, :, rank], values[0]]
    for result, expected in zip(results, [summed, summed[:, rank : rank + 1], *moved]):
        fw.check(result, expected)


def test_an_op_on_the_host_never_overtakes_a_queued_one(hvd, fw):
    slow = jax.jit(lambda own: hvd.allreduce(busy(own, 50 * (hvd.rank() == 0)), op=hvd.Sum))
    own = jnp.float32(hvd.rank() + 1)
    for _ in range(3):
        queued, direct = slow(own), hvd.allreduce(own * 10, op=hvd.Sum)
        fw.check(jnp.stack([queued, direct]), [total(hvd), 10 * total(hvd)])


def test_errors_carry_our_message_and_the_job_goes_on(hvd, fw):
    with pytest.raises(jax.errors.JaxRuntimeError, match="Mismatched"):
        jax.jit(hvd.allreduce)(jnp.ones(hvd.rank() + 1)).block_until_ready()
    with pytest.raises(Exception, match="same number of rows on every rank"):
        jax.jit(hvd.allgather)(jnp.ones(9 * (hvd.rank() == 0))).block_until_ready()
    with pytest.raises(ValueError, match="splits cannot be traced"):
        jax.jit(lambda x: hvd.alltoall(x, [1] * hvd.size()))(jnp.ones(hvd.size()))
    with pytest.raises(RuntimeError, match="handle is for eager code"):
        jax.jit(hvd.allreduce_async)(jnp.ones(1))
    fw.check(jax.jit(hvd.allreduce)(jnp.ones(1)), [1])


def test_pytrees_with_other_keys_are_an_error_that_shows_both(hvd, fw):
    own = jnp.ones(2)
    tree = {"bias": own, "kernel" if hvd.rank() else "weight": own}
    both = r"structure .*: \['bias'\] \['weight'\] on rank 0; \['bias'\] \['kernel'\] on rank"
    for collective in (hvd.allreduce, jax.jit(hvd.allgather), hvd.broadcast_parameters):
        with pytest.raises(Exception, match=both):
            jax.block_until_ready(collective(tree))
    with pytest.raises(hvd.HorovodInternalError, match="Mismatched structure"):
        hvd.allreduce([None, own] if hvd.rank() else [own, None])
    many = {f"layer {number} of rank {hvd.rank()}": own for number in range(3000)}
    with pytest.raises(hvd.HorovodInternalError, match="Mismatched structure"):
        hvd.allreduce(many)
    in_any_order = dict.fromkeys("ab" if hvd.rank() else "ba", own)
    fw.check(jit_on_some(hvd, hvd.allreduce)(in_any_order)["a"], own)


def test_integers_that_32_bits_cannot_hold_are_refused_on_every_rank(hvd):
    with jax.enable_x64(False), pytest.raises(Exception, match="jax_enable_x64"):
        hvd.allreduce({"tokens": np.int64(0 if hvd.rank() else 2**40)})


def test_an_error_whose_result_nobody_reads_is_raised_by_the_next_op(hvd, fw):
    late = jax.jit(lambda x: hvd.allreduce(busy(x, 20)))
    with pytest.raises(jax.errors.JaxRuntimeError, match="Mismatched"):
        late(jnp.ones(hvd.rank() + 1))
        hvd.barrier()
    fw.check(hvd.allreduce(jnp.ones(1)), [1])


def test_a_process_set_and_a_reference(hvd, fw):
    with process_sets(hvd, [0]) as (alone,):
        reference = jax.new_ref(jnp.full(2, hvd.rank() + 1.0))

        @jax.jit
        def run():
            hvd.allreduce_(reference, op=hvd.Sum)
            if alone.included():
                hvd.allreduce_(reference, postscale_factor=2.0, process_set=alone)

        run()
    fw.check(reference, [total(hvd) * (1 if hvd.rank() else 2)] * 2)


@pytest.mark.engines("shm")
def test_the_engine_works_in_xlas_own_buffers(hvd):
    from hvdbind.xla.ffi import Operands

    own, function = jnp.ones(1 << 18), jax.jit(hvd.allreduce)
    with mock.patch.object(Operands, "address", autospec=True, side_effect=Operands.address) as spy:
        result = function(own).block_until_ready()
    seen = {call.args[1].source.address for call in spy.call_args_list}
    assert seen == {own.unsafe_buffer_pointer(), result.unsafe_buffer_pointer()}


def test_the_lowering_for_other_devices(hvd, fw):
    from hvdbind.jax import internals

    def run(own):
        return hvd.allreduce(own, op=hvd.Sum), hvd.allgather(own)

    with mock.patch.object(internals, "_IN_HOST_MEMORY", ()):
        summed, gathered = jax.jit(run)(jnp.array([hvd.rank() + 1.0]))
    fw.check(summed, [total(hvd)])
    fw.check(gathered, np.arange(hvd.size()) + 1)


def test_shutdown_waits_for_queued_ops_and_a_dead_peer_raises(programs):
    source = """
        import os, time, jax, jax.numpy as jnp, pytest, hvdbind.jax as hvd
        hvd.init()
        work = lambda x: jax.lax.fori_loop(0, 200 * hvd.rank(), lambda _, m: jnp.tanh(m @ m), x)
        reduce = jax.jit(lambda x: hvd.allreduce(1 + (work(x).max() > 2), op=hvd.Sum))
        result = reduce(jnp.ones((256, 256)))
        hvd.shutdown()
        assert result == 2
        hvd.init()
        if hvd.rank():
            os._exit(0)
        with pytest.raises(jax.errors.JaxRuntimeError, match="[Rr]ank 1"):
            reduce(jnp.ones((256, 256))).block_until_ready()
        """
    programs.job(2, source)
