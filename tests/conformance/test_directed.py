"""send, recv, reduce, gather and scatter."""

import time
from functools import partial

import numpy as np
import pytest

from harness.gradients import gradient_of
from harness.inputs import await_poll, dtypes, everyone, process_sets, whole_numbers

with_pairs = pytest.mark.min_ranks(2)


def with_a_peer(hvd):
    """Ranks 0 and the last. Horovod can pass messages only within a process set of two."""
    if hvd.engine_name() == "horovod" and hvd.size() != 2:
        pytest.skip("Horovod needs a set of the two")
    return hvd.rank() == 0, hvd.rank() == hvd.size() - 1, hvd.size() - 1


@with_pairs
def test_the_receiver_learns_each_shape_and_dtype_in_order(hvd, fw):
    sends, receives, last = with_a_peer(hvd)
    cases = [(dtype, (2, 3)) for dtype in dtypes(hvd, fw)]
    cases += [("float32", shape) for shape in [(1,), (300_001,), (3, 1, 2, 2)]]
    cases += [("int32", shape) for shape in [(), (0, 2)] if fw.name != "mxnet"]
    for dtype, shape in cases:
        values = whole_numbers(7, shape, dtype)
        if sends:
            hvd.send(tensor := fw.tensor(values, dtype), last)
            fw.check(tensor, values)
        elif receives:
            fw.check(tensor := hvd.recv(0), values)
            assert fw.dtype(tensor) == dtype
    hvd.barrier()


@pytest.mark.native
@with_pairs
def test_a_ring_of_async_messages_among_unnamed_collectives(hvd, fw):
    rank, size = hvd.rank(), hvd.size()
    after, before = (rank + 1) % size, (rank - 1) % size
    handles = [hvd.send_async(fw.tensor([rank, n], "int32"), after) for n in range(rank + 1)]
    handles += [hvd.send_async(fw.tensor([n] * n, "int32"), after, name=f"n{n}") for n in (1, 2)]
    fw.check(hvd.allreduce(fw.tensor([1], "int32"), op=hvd.Sum), [size])
    named = {n: hvd.recv_async(before, name=f"n{n}") for n in (2, 1)}
    unnamed = [hvd.recv_async(before) for _ in range(before + 1)]
    for n, handle in reversed(list(enumerate(unnamed))):
        await_poll(hvd, handle)
        fw.check(hvd.synchronize(handle), [before, n])
    for n, handle in named.items():
        fw.check(hvd.synchronize(handle), [n] * n)
    assert all(hvd.synchronize(handle) is None for handle in handles)


@pytest.mark.native
@with_pairs
def test_a_send_ends_only_once_the_peer_has_posted_its_recv(hvd, fw):
    sends, receives, last = with_a_peer(hvd)
    if sends:
        handle = hvd.send_async(fw.tensor([1.0], "float32"), last)
        time.sleep(0.1)
        assert not hvd.poll(handle)
    hvd.barrier()
    if sends:
        hvd.synchronize(handle)
    elif receives:
        fw.check(hvd.recv(0), [1])


def in_form(hvd, form, kind, *arguments, **options):
    if form == "blocking":
        return getattr(hvd, kind)(*arguments, **options)
    return hvd.synchronize(getattr(hvd, f"{kind}_async")(*arguments, **options))


@pytest.mark.parametrize("form", ["blocking", "async"])
def test_reduce_gather_and_scatter(hvd, fw, form):
    rank, size, call = hvd.rank(), hvd.size(), partial(in_form, hvd, form)
    values, fewest = everyone(hvd, (2 * size + 1, 2)), int(fw.name == "mxnet")
    for root in {0, size - 1}:
        own = fw.tensor(values[rank])
        results = [
            call("reduce", own, root),
            call("reduce", own, root, op=hvd.Sum, name="summed"),
            call("gather", fw.tensor(values[rank, : rank + fewest]), root),
        ]
        ragged = np.concatenate([rows[: r + fewest] for r, rows in enumerate(values)])
        for result, expected in zip(results, [values.mean(0), values.sum(0), ragged]):
            assert (result is None) == (rank != root)
            if rank == root:
                fw.check(result, expected, 1e-6)
        given, splits = (own, [1] * (size - 1) + [2]) if rank == root else (None, None)
        fw.check(call("scatter", given, root), np.array_split(values[root], size)[rank])
        share = values[root, rank : rank + 1 + (rank == size - 1)]
        fw.check(call("scatter", given, root, splits, name="uneven"), share)


@pytest.mark.native
@pytest.mark.min_ranks(3)
def test_ranks_are_global_within_a_process_set(hvd, fw):
    rank = hvd.rank()
    with process_sets(hvd, [0, 2]) as (pair,):
        if rank == 0:
            with pytest.raises(ValueError, match=r"another of the global ranks \[0, 2\], not 1"):
                hvd.send(fw.tensor([1.0]), 1, process_set=pair)
            hvd.send(fw.tensor([5.0]), 2, process_set=pair)
        elif rank == 2:
            fw.check(hvd.recv(0, process_set=pair), [5])
        if pair.included():
            whole = hvd.gather(fw.tensor([rank], "int32"), 2, process_set=pair)
            fw.check(hvd.scatter(whole, 2, process_set=pair), [rank])


@pytest.mark.native
@with_pairs
def test_a_mistake_on_one_rank_fails_its_peers_and_the_job_goes_on(hvd, fw):
    sends, receives, last = with_a_peer(hvd)
    own = fw.tensor([1.0], "float32")
    with pytest.raises(fw.failure, match="Mismatched root rank in gather"):
        hvd.gather(own, hvd.rank())
    with pytest.raises(fw.failure, match=r"Mismatched collective .*reduce on rank 0"):
        fw.numpy(hvd.reduce(own, 0) if sends else hvd.allreduce(own))
    with pytest.raises(ValueError if sends else fw.failure, match="splits needs"):
        hvd.scatter(own, 0, [9] * hvd.size())
    if sends:
        with pytest.raises((TypeError, ValueError)):
            hvd.send(object(), last)
        hvd.send(own, last)
    elif receives:
        with pytest.raises(fw.failure, match=f"from rank 0 to rank {last}.* failed on rank 0"):
            hvd.recv(0)
        fw.check(hvd.recv(0), [1])


@pytest.mark.native
@with_pairs
def test_a_peer_that_has_joined_is_named(hvd, fw):
    if hvd.rank() == 0:
        with pytest.raises(fw.failure, match=r"from rank 1 to rank 0.* rank 1 called join"):
            hvd.recv(1)
    hvd.join()


@pytest.mark.horovod
@pytest.mark.min_ranks(3)
def test_horovod_names_the_native_engine_for_a_pair_that_is_no_set(hvd):
    with pytest.raises(NotImplementedError, match="native engine"):
        hvd.recv((hvd.rank() + 1) % hvd.size())


def constant(fw, tensor):
    if fw.name == "jax":
        return fw.jax.lax.stop_gradient(tensor)
    return fw.tf.stop_gradient(tensor) if fw.name == "tensorflow" else tensor.detach()


differentiating = pytest.mark.frameworks("torch", "cuda", "tensorflow", "jax")


@differentiating
@pytest.mark.parametrize("form", ["blocking", "async"])
def test_the_gradient_of_scatter_reaches_the_root(hvd, fw, form):
    rank, root = hvd.rank(), hvd.size() - 1

    def weighted(x):
        return in_form(hvd, form, "scatter", x, root, [1] + [0] * root) * (rank + 3)

    fw.check(gradient_of(fw, weighted, fw.tensor([1.0, 2.0])), [3 * (rank == root), 0])


@differentiating
@pytest.mark.parametrize("form", ["blocking", "async"])
@pytest.mark.parametrize("kind", ["reduce", "gather"])
def test_a_result_that_only_the_root_has_may_be_read_but_not_differentiated(hvd, fw, kind, form):
    def trained(x):
        result = in_form(hvd, form, kind, x, 0)
        return x * 3 if result is None else result * 3

    def logged(x):
        in_form(hvd, form, kind, x, 0)
        return x * 3

    if hvd.rank() == 0 and hvd.size() > 1:
        with pytest.raises(NotImplementedError, match=f"Use all{kind}"):
            gradient_of(fw, trained, fw.tensor([1.0, 2.0]))
    else:
        fw.check(gradient_of(fw, trained, fw.tensor([1.0, 2.0])), [3, 3])
    fw.check(gradient_of(fw, logged, fw.tensor([1.0, 2.0])), [3, 3])


@pytest.mark.frameworks("torch", "cuda")
@with_pairs
@pytest.mark.parametrize("form", ["blocking", "async"])
@pytest.mark.parametrize("kind", ["reduce", "gather"])
@pytest.mark.parametrize("rows", [1, 100_000])
def test_the_root_hears_whether_a_peers_input_needs_a_gradient(hvd, fw, kind, form, rows):
    size = hvd.size()
    for peer_trains in [False, True, False, True]:
        own = fw.tensor(np.full(rows, hvd.rank() + 1.0))
        own.requires_grad_(peer_trains and hvd.rank() == size - 1)
        if (result := in_form(hvd, form, kind, own, 0)) is None:
            continue
        expected = (size + 1) / 2 * rows * (size if kind == "gather" else 1)
        weight = fw.tensor([1.0]).requires_grad_()
        if peer_trains:
            with pytest.raises(NotImplementedError, match=f"Use all{kind}"):
                (weight * result).sum().backward()
            weight.grad, result = None, result.detach()
        (weight * result).sum().backward()
        fw.check(weight.grad, [expected])


@differentiating
@pytest.mark.native
@with_pairs
def test_a_gradient_that_a_message_would_cut_is_refused(hvd, fw):
    rank, size = hvd.rank(), hvd.size()

    def times_a_neighbours(x, prepare):
        sending = hvd.send_async(prepare(x), (rank + 1) % size)
        other = hvd.recv((rank - 1) % size)
        hvd.synchronize(sending)
        return x * other

    with pytest.raises(NotImplementedError, match="No gradient passes through send and recv"):
        gradient_of(fw, lambda x: times_a_neighbours(x, lambda y: y), fw.tensor([1.0]))
    own = fw.tensor([rank + 1.0])
    grad = gradient_of(fw, lambda x: times_a_neighbours(x, lambda y: constant(fw, y)), own)
    fw.check(grad, [(rank - 1) % size + 1])


@pytest.mark.frameworks("torch", "tensorflow")
@with_pairs
def test_a_pipeline_may_send_its_gradients_back_by_hand(hvd, fw):
    sends, receives, last = with_a_peer(hvd)

    def first_stage(x):
        hvd.send(hidden := x * 3, last)
        return hidden * hvd.recv(last)

    for _ in range(2):
        if sends:
            fw.check(gradient_of(fw, first_stage, fw.tensor([2.0])), [36])
        elif receives:
            hvd.send(gradient_of(fw, lambda hidden: hidden**2, hvd.recv(0)), 0)
    hvd.barrier()


@pytest.mark.frameworks("torch")
@with_pairs
def test_a_receiver_may_also_assign_to_requires_grad(hvd, fw):
    sends, receives, last = with_a_peer(hvd)
    if sends:
        hvd.send(fw.tensor([3.0]).requires_grad_(), last)
    elif receives:
        hidden = hvd.recv(0)
        hidden.requires_grad = True
        (hidden**2).sum().backward()
        fw.check(hidden.grad, [6])
    hvd.barrier()


@pytest.mark.frameworks("torch")
def test_a_rank_that_passes_none_to_scatter_takes_part_in_its_gradient(hvd, fw):
    whole = fw.tensor(np.ones(hvd.size())).requires_grad_() if hvd.rank() == 0 else None
    (hvd.scatter(whole, 0) * (hvd.rank() + 1)).sum().backward()
    if whole is not None:
        fw.check(whole.grad, np.arange(hvd.size()) + 1)


@pytest.mark.frameworks("tensorflow", "jax")
def test_a_graph_is_refused(hvd, fw):
    tracing = fw.jax.jit if fw.name == "jax" else fw.tf.function
    for call in [lambda: hvd.recv_async(0), lambda: hvd.gather(fw.tensor([1.0]), 0)]:
        with pytest.raises(RuntimeError, match="reduce, gather, scatter and async messages"):
            tracing(call)()
