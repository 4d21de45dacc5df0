"""Collectives in tf.function and in TF1 graphs. The ranks have one inter-op thread."""

import random
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from harness.inputs import dtypes, everyone, process_sets, total

tf1 = tf.compat.v1
ONE_THREAD = tf1.ConfigProto(inter_op_parallelism_threads=1, use_per_session_threads=True)


def in_function(build):
    return tf.function(build, autograph=False)()


def in_session(build):
    with tf.Graph().as_default(), tf1.Session(config=ONE_THREAD) as session:
        fetches = build()
        session.run(tf1.global_variables_initializer())
        return session.run(fetches)


def unknown(value):
    """Hides a constant, on which TensorFlow would run Horovod's op while optimising the graph."""
    return tf.cast(tf.random.uniform([], 0, 1, tf.int32, seed=1), tf.float64) + value


RUNNERS = {"function": in_function, "session": in_session}
graph_kinds = pytest.mark.parametrize("kind", list(RUNNERS))


@graph_kinds
def test_every_collective_and_dtype(hvd, fw, kind):
    rank, size = hvd.rank(), hvd.size()
    inputs = {dtype: everyone(hvd, (size, 3), dtype) for dtype in dtypes(hvd, fw)}

    def build():
        tensors = [fw.tensor(values[rank], dtype) for dtype, values in inputs.items()]
        return (
            hvd.grouped_allreduce(tensors, op=hvd.Sum),
            hvd.grouped_reducescatter(tensors, op=hvd.Sum),
            [hvd.allgather(tensor[: rank + 1]) for tensor in tensors],
            [hvd.broadcast(tensor, size - 1) for tensor in tensors],
            [hvd.alltoall(tensor) for tensor in tensors],
        )

    for values, *results in zip(inputs.values(), *RUNNERS[kind](build)):
        summed = values.sum(0).astype(values.dtype)
        gathered = np.concatenate([own[: r + 1] for r, own in enumerate(values)])
        expected = [summed, summed[rank : rank + 1], gathered, values[-1], values[:, rank]]
        for result, wanted in zip(results, expected):
            fw.check(result, wanted)


def test_dynamic_shapes_and_splits(hvd, fw):
    @tf.function(input_signature=[tf.TensorSpec([None, 2]), tf.TensorSpec([None], tf.int32)])
    def exchange(rows, splits):
        gathered, (output, received) = hvd.allgather(rows), hvd.alltoall(rows, splits)
        assert gathered.shape.as_list() == output.shape.as_list() == [None, 2]
        return gathered, output, received

    rank, ranks = hvd.rank(), np.arange(hvd.size())
    for each in [1, 0, 30_000]:
        rows = tf.fill([each * (rank + 1) * hvd.size(), 2], float(rank))
        gathered, output, received = exchange(rows, [each * (rank + 1)] * hvd.size())
        fw.check(gathered[:, 0], np.repeat(ranks, each * (ranks + 1) * hvd.size()))
        fw.check(output[:, 0], np.repeat(ranks, each * (ranks + 1)))
        fw.check(received, each * (ranks + 1))


@graph_kinds
def test_cond_and_while_loop(hvd, fw, kind):
    def build():
        def body(step, so_far):
            own = tf.cast(step, tf.float32) * (hvd.rank() + 1)
            summed = tf.cond(
                tf.equal(step % 2, 1), lambda: hvd.allreduce(own, op=hvd.Sum), lambda: own * 0
            )
            return step + 1, so_far + summed * tf.cast(step, tf.float32)

        # Horovod's ops have one name for all iterations.
        parallel = 1 if hvd.engine_name() == "horovod" else 10
        return tf.while_loop(
            lambda step, _: step < 20, body, [0, 0.0], parallel_iterations=parallel
        )[1]

    fw.check(RUNNERS[kind](build), total(hvd) * sum(step**2 for step in range(1, 20, 2)))


@graph_kinds
def test_hundreds_of_ops_that_become_ready_in_different_orders(hvd, fw, kind):
    def build():
        results, previous = {}, unknown(0)
        for number in random.Random(hvd.rank()).sample(range(300), 300):
            previous = tf.minimum(previous, 0) + number * (hvd.rank() + 1)
            results[number] = hvd.allreduce(previous, op=hvd.Sum, name=f"op{number}")
        return tf.stack([results[number] for number in range(300)])

    fw.check(RUNNERS[kind](build), np.arange(300) * total(hvd))


@pytest.mark.native
@graph_kinds
def test_names_do_not_depend_on_what_else_was_traced(hvd, fw, kind):
    if hvd.rank() == 0:
        tf.function(lambda: hvd.allreduce(tf.ones(1))).get_concrete_function()

    def build():
        for _ in range(hvd.rank() + 1):  # leaves each rank with other counters in its names
            with tf.name_scope("layer"):
                own = tf.constant(1.0) + hvd.rank()
        return [hvd.allreduce(own * factor, op=hvd.Sum) for factor in (1, 10)]

    fw.check(tf.stack(RUNNERS[kind](build)), [total(hvd), 10 * total(hvd)])


def test_a_function_called_twice_keeps_its_calls_apart(hvd, fw):
    weight = tf.Variable(1.0)
    inner = tf.function(lambda tensor: hvd.allreduce(tensor * weight, op=hvd.Sum))

    @tf.function
    def outer(own):
        inputs = [own, own * 10]
        for _ in range(30):  # a different one comes late on each rank
            inputs[hvd.rank() % 2] += tf.cast(unknown(0), tf.float32)
        return tf.stack([inner(tensor) for tensor in inputs])

    fw.check(outer(tf.constant(hvd.rank() + 1.0)), [total(hvd), 10 * total(hvd)])


@pytest.mark.native
def test_a_result_that_only_one_rank_uses(hvd, fw):
    @tf.function
    def step():
        summed = hvd.allreduce(tf.constant(hvd.rank() + 1), op=hvd.Sum)
        return 0 if hvd.rank() else summed

    fw.check(step(), 0 if hvd.rank() else total(hvd))


@pytest.mark.native
def test_join_and_barrier_come_after_the_ops_before_them(hvd, fw):
    @tf.function
    def run():
        results = [tf.constant(1)]
        for _ in range(hvd.rank() + 1):
            results.append(hvd.allreduce(results[-1] * 0 + 1, op=hvd.Sum))
        last = hvd.join()
        hvd.barrier()
        return tf.stack(results[1:]), last

    results, last = run()
    fw.check(results, hvd.size() - np.arange(hvd.rank() + 1))
    fw.check(last, hvd.size() - 1)


@pytest.mark.min_ranks(2)
@graph_kinds
def test_errors_have_horovods_types_and_the_job_goes_on(hvd, fw, kind):
    with pytest.raises(tf.errors.FailedPreconditionError, match="Mismatched"):
        RUNNERS[kind](lambda: hvd.allreduce(tf.ones(hvd.rank() + 1), name="uneven"))
    with pytest.raises(tf.errors.InvalidArgumentError, match="splits"):
        RUNNERS[kind](lambda: hvd.alltoall(tf.ones(1), [1] * hvd.size()))
    fw.check(RUNNERS[kind](lambda: hvd.allreduce(tf.ones(1), op=hvd.Sum)), [hvd.size()])


def test_what_a_graph_cannot_do_fails_while_tracing(hvd):
    is_old = tf.__version__.startswith("2.15")
    cards = mock.patch.object(tf.config, "get_visible_devices", lambda _: [] if is_old else ["GPU"])
    cause = "need TensorFlow 2.18" if is_old else "a GPU is visible"
    cause = "the Horovod engine" if hvd.engine_name() == "horovod" else cause
    with cards, pytest.raises(ValueError, match=f"{cause}.* jit_compile=False"):
        tf.function(hvd.allreduce, jit_compile=True).get_concrete_function(tf.ones(1))
    with pytest.raises(RuntimeError, match="Handles are for eager code"):
        tf.function(hvd.allreduce_async).get_concrete_function(tf.ones(1))


def test_in_place_means_a_variable_and_never_the_tensor_it_came_from(hvd, fw):
    initial = tf.fill([5000], hvd.rank() + 1.0)
    eager, traced = tf.Variable(initial), tf.Variable(initial)
    hvd.allreduce_(eager, op=hvd.Sum)
    in_function(lambda: hvd.allreduce_(traced, op=hvd.Sum))
    for variable, expected in [
        (eager, total(hvd)),
        (traced, total(hvd)),
        (initial, hvd.rank() + 1),
    ]:
        fw.check(variable, np.full(5000, expected))
    with pytest.raises(TypeError, match="takes variables"):
        hvd.allreduce_(initial)


@pytest.mark.native
def test_a_bfloat16_scalar(hvd, fw):
    fw.check(hvd.allreduce(tf.constant(hvd.rank() + 1, tf.bfloat16), op=hvd.Sum), total(hvd))


def test_an_eager_tensor_reaches_the_engine_without_a_copy(hvd):
    from hvdbind.tensorflow.adapter import TENSORFLOW

    tensor = tf.ones(1000)
    assert np.shares_memory(TENSORFLOW.stage(tensor), TENSORFLOW.stage(tensor))


@pytest.mark.min_ranks(2)
def test_place_ops(hvd, fw):
    with process_sets(hvd, [1]) as (subset,):
        number = subset.process_set_id

        def build():
            ops = [hvd.size_op(), hvd.local_size_op(), hvd.rank_op(), hvd.local_rank_op()]
            included = map(hvd.process_set_included_op, [number, 99])
            return tf.stack([*ops, hvd.size_op(number), *included])

        for result in [build(), in_function(build), in_session(build)]:
            fw.check(result, [hvd.size()] * 2 + [hvd.rank()] * 2 + [1, hvd.rank() == 1, -2])


@pytest.mark.parametrize("kind", ["eager", *RUNNERS])
def test_gradients_by_hand(hvd, fw, kind):
    rank, size, summed = hvd.rank(), hvd.size(), total(hvd)
    weights = np.arange(size) + 1.0
    cases = [
        (lambda t: hvd.allreduce(t, op=hvd.Sum, prescale_factor=2.0), [2 * summed] * size),
        (lambda t: hvd.grouped_allreduce([t, t * 5])[0], [summed / size] * size),
        (lambda t: hvd.broadcast(t, 0), [0 if rank else summed / size] * size),
        (lambda t: hvd.allgather(t[: rank + 1]), (weights <= rank + 1) * summed / size),
        (lambda t: hvd.alltoall(t), weights),
        (lambda t: hvd.reducescatter(t), weights),
    ]

    def build():
        tensor, weight = tf.fill([size, 2], unknown(1)), unknown(rank + 1)
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(tensor)
            losses = [tf.reduce_sum(collective(tensor)) * weight for collective, _ in cases]
        if kind == "session":
            return [tf.gradients(loss, tensor)[0] for loss in losses]
        return [tape.gradient(loss, tensor) for loss in losses]

    for grad, (_, expected) in zip(build() if kind == "eager" else RUNNERS[kind](build), cases):
        fw.check(grad[:, 0], expected, 1e-12)


@pytest.mark.parametrize("kind", ["eager", *RUNNERS])
def test_indexed_slices(hvd, fw, kind):
    def build():
        rows = tf.range(hvd.rank() + 1)
        slices = tf.IndexedSlices(tf.ones([hvd.rank() + 1, 2]), rows, tf.constant([hvd.size(), 2]))
        dense, sparse = hvd.grouped_allreduce([tf.ones(1), slices])
        assert isinstance(sparse, tf.IndexedSlices)
        return dense, tf.convert_to_tensor(sparse)

    dense, sparse = build() if kind == "eager" else RUNNERS[kind](build)
    fw.check(dense, [1], 1e-6)
    fw.check(sparse[:, 1], 1 - np.arange(hvd.size()) / hvd.size(), 1e-6)


@pytest.mark.parametrize("kind", ["eager", *RUNNERS])
def test_the_average_of_integer_slices_is_a_true_division(hvd, fw, kind):
    def build():
        slices = tf.IndexedSlices(tf.constant([[2 * hvd.rank() + 1]]), tf.constant([0]), [1, 1])
        average, summed = hvd.allreduce(slices), hvd.allreduce(slices, op=hvd.Sum)
        assert (average.dtype, summed.dtype) == (tf.float64, tf.int32)
        return average.values, summed.values

    average, summed = build() if kind == "eager" else RUNNERS[kind](build)
    fw.check(summed[:, 0], 2 * np.arange(hvd.size()) + 1)
    fw.check(average[:, 0], (2 * np.arange(hvd.size()) + 1) / hvd.size(), 1e-12)


@pytest.mark.parametrize("kind", ["eager", "function"])
@pytest.mark.parametrize("length", [4, 100_000])
def test_a_variable_may_be_in_a_group_twice(hvd, fw, kind, length):
    variable = tf.Variable(tf.fill([length], hvd.rank() + 1.0))

    def build():
        hvd.grouped_allreduce_([variable, variable], op=hvd.Sum)

    build() if kind == "eager" else in_function(build)
    fw.check(variable, np.full(length, total(hvd)))


@pytest.mark.native
def test_an_op_keeps_the_values_of_a_variable_that_changes_while_a_peer_is_late(hvd, fw):
    variable = tf.Variable(tf.fill([1 << 20], hvd.rank() + 1.0))
    if hvd.rank():
        hvd.barrier()
    handle = hvd.allreduce_async(variable, name="late", op=hvd.Sum)
    variable.assign_add(tf.ones(1 << 20))
    del variable
    others = [tf.fill([1 << 20], -1.0) for _ in range(4)]
    if not hvd.rank():
        hvd.barrier()
    fw.check(hvd.synchronize(handle), np.full(1 << 20, total(hvd)))
    fw.check(tf.reduce_max(others), -1)


@pytest.mark.native
@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("place", ["__init__", "input"])
def test_an_exception_in_the_kernel_fails_the_op(hvd, fw, place, error):
    rank_op = tf.function(hvd.rank_op)
    summing = tf.function(lambda: hvd.allreduce(tf.ones(1), op=hvd.Sum, name="raising"))
    for function in (rank_op, summing):
        failing = mock.patch(f"hvdbind.tensorflow.c_api.Run.{place}", side_effect=error("no room"))
        with failing, pytest.raises(tf.errors.FailedPreconditionError, match="no room"):
            function()
    fw.check(summing(), [hvd.size()])
