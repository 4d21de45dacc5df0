"""Tensors that share memory, as tied weights do, within a group and among ops in flight."""

import time

import numpy as np
import pytest

from harness.inputs import process_sets, total

pytestmark = pytest.mark.native
# The others order such ops by themselves.
with_views = pytest.mark.frameworks("numpy", "torch", "cuda")
in_host_memory = pytest.mark.frameworks("numpy", "torch")
small_and_large = pytest.mark.parametrize("length", [16, 100_000])
# Sent with the request, reduced whole, reduced in lanes, and sent apart from its neighbours.
each_length = pytest.mark.parametrize("length", [16, 2000, 20_000, 400_000])


def pattern(length, factor):
    return (np.arange(length) % 13 + 1.0) * factor


def be_late(hvd, late):
    time.sleep(0.02 * (hvd.rank() == late))


@each_length
def test_a_tensor_that_is_twice_in_a_group_is_reduced_once(hvd, fw, length):
    tied, other = (fw.variable(pattern(length, n * (hvd.rank() + 1))) for n in (1, 2))
    hvd.grouped_allreduce_([tied, other, tied], op=hvd.Sum)
    fw.check(tied, pattern(length, total(hvd)))
    fw.check(other, pattern(length, 2 * total(hvd)))


@each_length
def test_two_averages_of_one_tensor_in_any_order_and_timing(hvd, fw, length):
    may_differ = fw.name != "mxnet"  # which holds back a write until the one before it has ended
    for turn in range(6):
        tied = fw.variable(pattern(length, 2 * hvd.rank()))
        be_late(hvd, turn % 3)
        handles = []
        for name in ["a", "b"][:: -1 if may_differ and hvd.rank() and turn % 2 else 1]:
            handles.append(hvd.allreduce_async_(tied, name=name))
            be_late(hvd, turn - 3)
        for handle in handles:
            hvd.synchronize(handle)
        fw.check(tied, pattern(length, hvd.size() - 1))


@with_views
@each_length
@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_ops_on_one_tensor_take_effect_in_the_programs_order(hvd, fw, length, step):
    size, first = hvd.size(), pattern(length * step, 1)[::step]
    for late in range(3):
        tensor = fw.variable(pattern(length * step, hvd.rank() + 1))[::step]
        be_late(hvd, late)
        before = hvd.allgather_async(tensor)
        writes = [hvd.allreduce_async_(tensor, op=hvd.Sum) for _ in range(2)]
        after = hvd.allreduce_async(tensor, op=hvd.Max)
        writes.append(hvd.broadcast_async_(tensor, size - 1))
        fw.check(hvd.synchronize(after), first * total(hvd) * size)
        fw.check(hvd.synchronize(before), np.concatenate([first * (r + 1) for r in range(size)]))
        for result in list(map(hvd.synchronize, writes)):
            fw.check(result, first * total(hvd) * size)


@with_views
@each_length
def test_views_that_overlap_in_part(hvd, fw, length):
    half = length // 2
    whole = fw.variable(pattern(length, hvd.rank() + 1))
    hvd.grouped_allreduce_([whole[: half + 3], whole[half:], whole[1::2]], op=hvd.Sum)
    fw.check(whole, pattern(length, total(hvd)))

    whole = fw.variable(pattern(length, 2 * hvd.rank()))
    be_late(hvd, 0)
    for handle in [hvd.allreduce_async_(part) for part in (whole[: half + 3], whole[half:])]:
        hvd.synchronize(handle)
    fw.check(whole, pattern(length, hvd.size() - 1))


@each_length
def test_a_group_that_is_tied_on_one_rank_only(hvd, fw, length):
    first = fw.variable(pattern(length, hvd.rank() + 1))
    second = fw.variable(pattern(length, hvd.rank() + 1)) if hvd.rank() else first
    hvd.grouped_allreduce_([first, second], op=hvd.Sum)
    for tensor in (first, second):
        fw.check(tensor, pattern(length, total(hvd)))


@in_host_memory
@small_and_large
@pytest.mark.min_ranks(4)
def test_a_sum_along_the_rows_of_a_grid_and_then_along_its_columns(hvd, fw, length):
    with process_sets(hvd, [0, 1], [2, 3], [0, 2], [1, 3]) as lines:
        for late in range(4):
            tensor = fw.variable(pattern(length, 10 ** hvd.rank()))
            be_late(hvd, late)
            own = [line for line in lines if line.included()]
            for handle in [hvd.allreduce_async_(tensor, op=hvd.Sum, process_set=s) for s in own]:
                hvd.synchronize(handle)
            fw.check(tensor, pattern(length, 1111 if own else 10 ** hvd.rank()))


@in_host_memory
@small_and_large
@pytest.mark.min_ranks(3)
@pytest.mark.parametrize("second", ["allreduce_async", "allreduce_async_"])
def test_an_op_waits_for_a_write_in_another_set_and_join_waits_for_both(hvd, fw, length, second):
    rank, handles = hvd.rank(), []
    tensor = fw.variable(pattern(length, rank + 1))
    with process_sets(hvd, [0, 1]) as (pair,):
        be_late(hvd, 1)
        if pair.included():
            handles.append(hvd.allreduce_async_(tensor, op=hvd.Sum, process_set=pair))
        handles.append(getattr(hvd, second)(tensor[1::2], op=hvd.Sum))
        hvd.join()
        *_, result = map(hvd.synchronize, handles)
    fw.check(result, pattern(length, total(hvd) + 3)[1::2])


@in_host_memory
@small_and_large
@pytest.mark.min_ranks(3)
@pytest.mark.parametrize("first", ["allreduce_async", "allreduce_async_"])
@pytest.mark.parametrize("last_joins", [False, True])
def test_writes_keep_their_order_though_a_peer_holds_the_first(hvd, fw, length, first, last_joins):
    """Rank 0 has one tensor in two ops. Rank 1 has two, and its first waits for another set."""
    rank, handles = hvd.rank(), []
    one = fw.variable(pattern(length, rank + 1))
    other = fw.variable(pattern(length, 1)) if rank else one
    with process_sets(hvd, [1, 2]) as (pair,):
        time.sleep(0.02 * (rank != 1) + 0.02 * (rank > 1))
        if pair.included():
            handles.append(hvd.allreduce_async_(one, op=hvd.Max, process_set=pair))
        if last_joins and rank > 1:
            time.sleep(0.02)
        else:
            handles.append(getattr(hvd, first if rank else "allreduce_async_")(one, op=hvd.Sum))
            handles.append(hvd.allreduce_async_(other, op=hvd.Sum))
        hvd.join()
        for handle in handles:
            hvd.synchronize(handle)
    if rank < 2:
        first_sum, peers = (1 + 3, 1) if last_joins else (total(hvd) + 1, hvd.size() - 1)
        fw.check(other, pattern(length, first_sum + peers))


@in_host_memory
@small_and_large
@pytest.mark.min_ranks(2)
def test_a_read_between_two_writes_sees_the_first_whatever_order_a_peer_has(hvd, fw, length):
    rank, own = hvd.rank(), pattern(length, hvd.rank() + 1)
    tied = fw.variable(own.copy())
    forms = {"first": hvd.allreduce_async_, "read": hvd.allreduce_async}
    forms["second"] = hvd.allreduce_async_
    time.sleep(0.02 * (rank > 0))
    handles = {
        name: forms[name](fw.variable(own.copy()) if rank else tied, name=name, op=hvd.Sum)
        for name in list(forms)[:: -1 if rank else 1]
    }
    results = {name: hvd.synchronize(handle) for name, handle in handles.items()}
    for name in ("read", "second"):
        fw.check(results[name], pattern(length, 2 * total(hvd) - 1))


@in_host_memory
@small_and_large
@pytest.mark.min_ranks(2)
@pytest.mark.parametrize("writes", [1, 2])
def test_chains_of_writes_and_a_read_may_come_in_any_order(hvd, fw, length, writes):
    chain = [hvd.allreduce_async_] * writes + [hvd.allreduce_async]
    tensors = {name: fw.variable(pattern(length, hvd.rank() + 1)) for name in "ab"}
    be_late(hvd, 1)
    handles = [
        start(tensors[name], name=f"{name} {link}", op=hvd.Sum)
        for name in list(tensors)[:: -1 if hvd.rank() else 1]
        for link, start in enumerate(chain)
    ]
    for result in list(map(hvd.synchronize, handles))[writes :: len(chain)]:
        fw.check(result, pattern(length, total(hvd) * hvd.size() ** writes))


@in_host_memory
@small_and_large
@pytest.mark.min_ranks(2)
def test_a_message_carries_what_an_earlier_op_wrote(hvd, fw, length):
    tensor = fw.variable(pattern(length, hvd.rank() + 1))
    receiving = hvd.recv_async(0) if hvd.rank() == 1 else None
    be_late(hvd, 1)
    handles = [hvd.allreduce_async_(tensor, op=hvd.Sum)]
    if hvd.rank() == 0:
        handles.append(hvd.send_async(tensor, 1))
    elif hvd.rank() == 1:
        fw.check(hvd.synchronize(receiving), pattern(length, total(hvd)))
    for handle in handles:
        hvd.synchronize(handle)


@in_host_memory
@small_and_large
@pytest.mark.min_ranks(2)
@pytest.mark.parametrize("kind", ["send", "scatter", "broadcast"])
def test_a_write_neither_waits_for_an_earlier_read_nor_changes_it(hvd, fw, length, kind):
    """The peers ask for rank 0's tensor only after the write has ended."""
    rank, size = hvd.rank(), hvd.size()
    tensor = fw.variable(pattern(length, rank + 1))
    if rank == 0:
        reading = getattr(hvd, f"{kind}_async")(tensor, int(kind == "send"), name="read")
    fw.check(hvd.allreduce_(tensor, op=hvd.Sum), pattern(length, total(hvd)))
    expected = pattern(length, 1)
    if rank == 0:
        hvd.synchronize(reading)
    elif kind == "scatter":
        fw.check(hvd.scatter(None, 0, name="read"), np.array_split(expected, size)[rank])
    elif kind == "broadcast":
        fw.check(hvd.broadcast(tensor, 0, name="read"), expected)
    elif rank == 1:
        fw.check(hvd.recv(0, name="read"), expected)


@in_host_memory
@pytest.mark.min_ranks(2)
def test_neighbours_in_one_buffer_do_not_wait_for_each_other(hvd, fw):
    whole, expected = fw.variable(pattern(24, hvd.rank() + 1)), pattern(24, total(hvd))

    def write_the_middle():
        return hvd.allreduce_async_(whole[8:16], name="middle", op=hvd.Sum)

    early = write_the_middle() if hvd.rank() == 0 else None
    for part in (slice(8), slice(16, 24)):
        fw.check(hvd.allreduce(whole[part], op=hvd.Sum), expected[part])
    fw.check(hvd.synchronize(write_the_middle() if early is None else early), expected[8:16])
