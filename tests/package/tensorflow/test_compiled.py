"""Collectives under `jit_compile=True`. In the mixed case, rank 1 runs the function uncompiled."""

import tempfile

import numpy as np
import pytest
import tensorflow as tf

from harness.inputs import dtypes, everyone, process_sets, total
from harness.replicas import checking

pytestmark = [pytest.mark.native, pytest.mark.min_ranks(2)]
both_cases = pytest.mark.parametrize("case", ["compiled", "mixed"])


def jit(hvd, case="compiled", **options):
    return tf.function(jit_compile=case == "compiled" or hvd.rank() != 1, **options)


def busy(value, amount):
    """The same value, after work that XLA could put behind a later op."""
    matrix = tf.fill([64, 64], tf.cast(tf.reduce_sum(value), tf.float32))
    for _ in range(amount):
        matrix = tf.tanh(matrix @ matrix)
    return value + tf.cast(tf.reduce_max(tf.tanh(matrix)) > 2, value.dtype)


@both_cases
def test_every_collective_and_dtype(hvd, fw, case):
    rank, size = hvd.rank(), hvd.size()
    inputs = {dtype: everyone(hvd, (size, 3), dtype) for dtype in dtypes(hvd, fw)}

    @jit(hvd, case)
    def run(tensors):
        hvd.barrier()
        return (
            hvd.grouped_allreduce(tensors, op=hvd.Sum),
            hvd.grouped_reducescatter(tensors, op=hvd.Sum),
            hvd.grouped_allgather([tf.transpose(tensor) for tensor in tensors]),
            [hvd.broadcast(tensor[0, 0], size - 1) for tensor in tensors],
            [hvd.alltoall(tensor) for tensor in tensors],
        )

    outputs = run([fw.tensor(values[rank], dtype) for dtype, values in inputs.items()])
    for values, *results in zip(inputs.values(), *outputs):
        summed, gathered = values.sum(0).astype(values.dtype), np.concatenate(values.swapaxes(1, 2))
        expected = [summed, summed[rank : rank + 1], gathered, values[-1, 0, 0], values[:, rank]]
        for result, wanted in zip(results, expected):
            fw.check(result, wanted)


@both_cases
def test_order_holds_under_uneven_work_unused_results_loops_and_branches(hvd, fw, case):
    rank, summed = hvd.rank(), total(hvd)

    @jit(hvd, case)
    def run(own, steps):
        first = hvd.allreduce(busy(own, 20 * (rank % 2)), op=hvd.Sum)
        second = hvd.allreduce(busy(own * 10, 20 * (1 - rank % 2)), op=hvd.Sum)
        twins = [hvd.allreduce(own, op=hvd.Sum) for _ in range(2)]
        so_far = own * 0
        for step in tf.range(steps):
            if step % 2 == 1:
                so_far += hvd.allreduce(own * tf.cast(step, tf.float32), op=hvd.Sum)
        return tf.stack([first, second, so_far, *twins[:rank]])

    expected = [summed, 10 * summed, 4 * summed, summed, summed][: 3 + min(rank, 2)]
    for _ in range(5):
        fw.check(run(tf.constant(rank + 1.0), tf.constant(5)), expected)


def test_shapes_that_tracing_does_not_know(hvd, fw):
    @jit(hvd, input_signature=[tf.TensorSpec([None, None])])
    def run(rows):
        with tf.GradientTape() as tape:
            tape.watch(rows)
            results = hvd.allreduce(rows), hvd.allgather(rows), hvd.reducescatter(rows)
        return *results, tape.gradient(results, rows), hvd.size_op()

    rank, size = hvd.rank(), hvd.size()
    for count in (size + 1, 1):
        values = everyone(hvd, (count, 2))
        mean, gathered, share, grad, size_op = run(tf.constant(values[rank]))
        fw.check(mean, values.mean(0), 1e-6)
        fw.check(gathered, np.concatenate(values))
        fw.check(share, np.array_split(values.mean(0), size)[rank], 1e-6)
        fw.check(grad, np.full((count, 2), 3), 1e-6)
        fw.check(size_op, size)


def test_a_size_that_depends_on_values_is_refused(hvd):
    select = jit(hvd)(lambda values: hvd.allgather(tf.boolean_mask(values, values > 1)))
    with pytest.raises((tf.errors.OpError, ValueError)):
        select(tf.constant([1.0, 2.0, 3.0]))


@pytest.mark.parametrize("case", ["compiled", "mixed", "tape outside"])
def test_gradients_by_hand(hvd, fw, case):
    rank, size, summed = hvd.rank(), hvd.size(), total(hvd)
    weights = np.arange(size) + 1.0
    cases = [
        (lambda t: hvd.allreduce(t, op=hvd.Sum, prescale_factor=2.0), [2 * summed] * (size + 1)),
        (lambda t: hvd.grouped_allreduce([t, t * 5])[0], [summed / size] * (size + 1)),
        (lambda t: hvd.broadcast(t, 0), [0 if rank else summed / size] * (size + 1)),
        (hvd.allgather, [summed / size] * (size + 1)),
        (lambda t: hvd.alltoall(t[:size]), [*weights, 0]),
        (hvd.reducescatter, [1, *weights]),
    ]
    for collective, expected in cases:

        def gradient(tensor, collective=collective):
            with tf.GradientTape() as tape:
                tape.watch(tensor)
                inner = jit(hvd)(collective) if case == "tape outside" else collective
                loss = tf.reduce_sum(inner(tensor)) * (rank + 1)
            return tape.gradient(loss, tensor)

        run = gradient if case == "tape outside" else jit(hvd, case, autograph=False)(gradient)
        fw.check(run(tf.ones([size + 1, 2], tf.float64))[:, 0], expected, 1e-12)


def make_step(hvd, case, weights, slopes_of=lambda x: [x, 2 * x]):
    @jit(hvd, case)
    def step(x):
        with tf.GradientTape() as tape:
            terms = zip(weights, slopes_of(x))
            loss = sum(tf.reduce_sum(w**2) * slope for w, slope in terms if slope is not None)
        for weight, grad in zip(weights, hvd.DistributedGradientTape(tape).gradient(loss, weights)):
            if grad is not None:
                weight.assign_sub(0.01 * grad)

    return step


@both_cases
@checking("error")
def test_a_tape_trains_as_one_process_and_checks_the_replicas(hvd, fw, case):
    weights = [tf.Variable(tf.ones(3)), tf.Variable(1.0, name="second")]
    step, own = make_step(hvd, case, weights), tf.constant(hvd.rank() + 1.0)
    for _ in range(4):
        step(own)
    for factor, weight in enumerate(weights, 1):
        expected = (1 - 0.02 * factor * total(hvd) / hvd.size()) ** 4
        fw.check(weight, np.full(weight.shape, expected), 1e-5)
    weights[1].assign_add(own)
    with pytest.raises(tf.errors.FailedPreconditionError, match="differ: parameter 'second"):
        for _ in range(70):
            step(own)


def test_gradients_that_are_none_on_some_ranks_raise_and_change_nothing(hvd, fw):
    weights = [tf.Variable(1.0), tf.Variable(1.0)]
    step = make_step(hvd, "compiled", weights, lambda x: [None, x] if hvd.rank() else [x, None])
    with pytest.raises(tf.errors.InvalidArgumentError, match="which gradients are None"):
        step(tf.constant(1.0))
    fw.check(tf.stack(weights), [1, 1])


def test_what_xla_cannot_express_raises_on_every_rank_and_the_job_goes_on(hvd, fw):
    own, table = tf.ones(hvd.rank() + 1), tf.Variable(tf.ones([3, 2]))

    def sparse():
        with tf.GradientTape() as tape:
            loss = tf.gather(table, [0])
        return hvd.DistributedGradientTape(tape).gradient(loss, table)

    with pytest.raises(ValueError, match=r"sparse gradients.*jit_compile=False"):
        jit(hvd)(sparse)()
    with pytest.raises(ValueError, match="alltoall with splits"):
        jit(hvd)(lambda: hvd.alltoall(own, [0] * hvd.size()))()
    with pytest.raises(tf.errors.FailedPreconditionError, match="Mismatched"):
        jit(hvd)(hvd.allreduce)(own)
    with pytest.raises(tf.errors.InvalidArgumentError, match="same number of rows on every rank"):
        jit(hvd)(hvd.allgather)(tf.ones(9 * (hvd.rank() == 0)))
    fw.check(jit(hvd)(hvd.allreduce)(own[:1]), [1])


def test_a_process_set_and_a_saved_function(hvd, fw):
    with process_sets(hvd, [1]) as (subset,), tempfile.TemporaryDirectory() as folder:
        module = tf.Module()

        @jit(hvd, input_signature=[tf.TensorSpec([None])])
        def run(own):
            summed = hvd.allreduce(own, op=hvd.Sum)
            return hvd.allgather(summed, process_set=subset) if subset.included() else summed

        module.run = run
        tf.saved_model.save(module, folder)
        fw.check(tf.saved_model.load(folder).run([hvd.rank() + 1.0]), [total(hvd)])


def test_a_dead_peer_raises(programs):
    source = """
        import os, pytest, tensorflow as tf, hvdbind.tensorflow as hvd
        hvd.init()
        reduce = tf.function(hvd.allreduce, jit_compile=True)
        reduce(tf.ones(1))
        if hvd.rank():
            os._exit(0)
        with pytest.raises(tf.errors.FailedPreconditionError, match="[Rr]ank 1"):
            reduce(tf.ones(1))
        """
    programs.job(2, source)
