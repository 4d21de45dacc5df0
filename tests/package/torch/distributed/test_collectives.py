"""torch.distributed's collectives on the backend "hvdbind"."""

import gc
import threading
import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from harness.distributed_calls import CASES, compare
from harness.inputs import everyone, total
from harness.programs import eventually
from harness.sharding import in_a_group
from hvdbind.torch.distributed.outputs import fill_parts
from hvdbind.torch.distributed.work import Origin, Work

pytestmark = pytest.mark.min_ranks(2)


@in_a_group
def test_every_call_gives_what_gloo_does(hvd):
    assert (dist.get_rank(), dist.get_world_size()) == (hvd.rank(), hvd.size())
    assert dist.get_backend() == "hvdbind"
    gloo = dist.new_group(backend="gloo")
    for name in CASES:
        compare(name, dist.group.WORLD, gloo)


@pytest.mark.min_ranks(3)
@in_a_group
def test_so_it_does_in_a_group_whose_ranks_are_in_another_order(hvd):
    ranks = [*range(1, hvd.size()), 0]
    ours, gloo = (dist.new_group(ranks, backend=name, sort_ranks=False) for name in (None, "gloo"))
    for name in CASES:
        compare(name, ours, gloo)


@pytest.mark.parametrize("shift", [0, 1])
@in_a_group
def test_every_collective_against_arithmetic(hvd, shift):
    """With those that Gloo lacks."""
    size = hvd.size()
    ranks = [(member + shift) % size for member in range(size)]
    group = dist.new_group(ranks, sort_ranks=False)
    rank, last, root = ranks.index(hvd.rank()), size - 1, ranks[-1]
    values = torch.from_numpy(everyone(hvd, (size, 3)))
    own, summed = values[rank], values.sum(0)

    def outcome(function, output, *arguments, **options):
        """Rank 1 makes the async form, which must pair with the others' blocking one."""
        if work := function(output, *arguments, **options, group=group, async_op=rank == 1):
            work.wait()
        return torch.stack(output) if isinstance(output, list) else output

    def blanks(*shape):
        return [torch.empty(shape) for _ in range(size)]

    reductions = {
        "SUM": summed,
        "AVG": values.mean(0),
        "MIN": values.amin(0),
        "MAX": values.amax(0),
    }
    for name, expected in {**reductions, "PRODUCT": values.prod(0)}.items():
        assert_close(outcome(dist.all_reduce, own.clone(), getattr(dist.ReduceOp, name)), expected)
    weighted = sum(member * each for member, each in enumerate(values))
    premultiplied = dist._make_nccl_premul_sum(float(rank))
    assert_close(outcome(dist.all_reduce, own.clone(), premultiplied), weighted)
    assert_close(outcome(dist.broadcast, own.T.clone(), root), values[last].T)
    assert_close(outcome(dist.reduce, own.clone(), root), summed if rank == last else own)
    assert_close(outcome(dist.all_gather, blanks(size, 3), own), values)
    assert_close(outcome(dist.all_gather, blanks(), own[0, 0]), values[:, 0, 0])
    assert_close(outcome(dist.all_gather_single, torch.empty(size, size, 3), own), values)
    assert_close(outcome(dist.reduce_scatter, torch.empty(3), list(own)), summed[rank])
    assert_close(outcome(dist.reduce_scatter_single, torch.empty(6)[::2], own), summed[rank])
    assert_close(outcome(dist.all_to_all, blanks(3), list(own)), values[:, rank])
    assert_close(outcome(dist.all_to_all_single, torch.empty(size, 3), own), values[:, rank])
    rows = list(own) if rank == last else None
    assert_close(outcome(dist.scatter, torch.empty(3), rows, root), values[last, rank])
    parts = blanks(size, 3) if rank == last else None
    outcome(dist.gather, own, parts, root)
    assert_close(parts, list(values) if rank == last else None)

    uneven = [row[:member] for member, row in enumerate(own)]
    assert_close(outcome(dist.reduce_scatter, torch.empty(rank), uneven), summed[rank, :rank])
    dist.all_gather(parts := [torch.empty(n) for n in range(size)], uneven[rank], group)
    assert_close(parts, [values[member, member, :member] for member in range(size)])
    share = outcome(dist.scatter, torch.empty(rank), uneven if rank == last else None, root)
    assert_close(share, values[last, rank, :rank])
    eights = values.to(torch.float8_e4m3fn)
    gathered = outcome(dist.all_gather_single, torch.empty_like(eights), eights[rank])
    assert_close(gathered.float(), values)


@in_a_group
def test_repeated_ops_fill_their_own_outputs_and_keep_none(hvd):
    for turn in range(3):
        output, own = torch.empty(2), torch.full([2 * hvd.size()], hvd.rank() + 1.0 + turn)
        dist.reduce_scatter_single(output, own)
        assert output.tolist() == [total(hvd) + turn * hvd.size()] * 2
        kept = weakref.ref(output)
        del output
        dist.barrier()
        gc.collect()
        assert kept() is None


@pytest.mark.parametrize("length", [3, 700_000])
@in_a_group
def test_an_output_may_overlap_the_input(hvd, length):
    rank, size = hvd.rank(), hvd.size()
    values = torch.arange(size * (size * length + 1.0), dtype=torch.float64).view(size, -1)
    whole, shares = slice(size * length), values[:, rank * length : (rank + 1) * length]
    for shift, stride in [(0, 0), (1, 0), (0, length)]:
        parts = [slice(shift + r * stride, shift + r * stride + length) for r in range(size)]
        own = values[rank].clone()
        dist.all_gather_single(own[whole], own[parts[rank]])
        assert torch.equal(own[whole], torch.cat([row[part] for row, part in zip(values, parts)]))

        own = values[rank].clone()
        dist.reduce_scatter_single(own[parts[rank]], own[whole])
        assert torch.equal(own[parts[rank]], shares.sum(0))

        own = values[rank].clone()
        dist.all_to_all_single(own[shift:][whole], own[whole])
        assert torch.equal(own[shift:][whole], shares.flatten())


@in_a_group
def test_a_barrier_completes_the_ops_that_nobody_waits_for(hvd):
    own, parts = torch.tensor(hvd.rank() + 1.0), [torch.zeros(()) for _ in range(hvd.size())]
    dist.all_gather(parts, own.clone(), async_op=True)
    dist.reduce(own, 0, async_op=True)
    dist.barrier()
    assert parts == list(range(1, hvd.size() + 1))
    assert own == (hvd.rank() + 1 if hvd.rank() else total(hvd))


@in_a_group
def test_an_op_that_nobody_waits_for_fills_its_outputs_and_is_freed(hvd):
    with torch.inference_mode():
        parts = [torch.zeros(()) for _ in range(hvd.size())]
    work = weakref.ref(dist.all_gather(parts, torch.tensor(hvd.rank() + 1.0), async_op=True))
    eventually(lambda: work() is None)
    assert parts == list(range(1, hvd.size() + 1))


def test_two_threads_never_wait_for_one_handle_at_once():
    """A handle lets other threads run while it makes its results."""
    handle = mock.Mock(**{"wait.side_effect": lambda: time.sleep(0.1)})
    work = Work(handle, [], None, Origin(0, None), [])
    other = threading.Thread(target=work.wait)
    other.start()
    work.wait()
    other.join()
    assert handle.wait.call_count == 1


@in_a_group
def test_a_barrier_waits_for_an_output_that_another_thread_is_filling(hvd):
    parts, filling = [torch.zeros(()) for _ in range(hvd.size())], threading.Event()

    def fill_late(*arguments):
        filling.set()
        time.sleep(0.3)
        fill_parts(*arguments)

    with mock.patch("hvdbind.torch.distributed.collectives.fill_parts", fill_late):
        dist.all_gather(parts, torch.tensor(hvd.rank() + 1.0), async_op=True)
    assert filling.wait(30)
    dist.barrier()
    assert parts == list(range(1, hvd.size() + 1))


@in_a_group
def test_messages_groups_and_horovods_calls_side_by_side(hvd):
    rank, size = hvd.rank(), hvd.size()
    ends, own = dist.new_group([0, size - 1]), torch.tensor([rank + 1.0])
    received = [torch.empty(1) for _ in range(2)]
    works = [dist.isend(own * tag, (rank + 1) % size, tag=tag) for tag in (1, 2)]
    works += [dist.irecv(received[tag - 1], (rank - 1) % size, tag=tag) for tag in (2, 1)]
    pending = dist.all_reduce(everyones := own.clone(), async_op=True)
    if rank in (0, size - 1):
        dist.all_reduce(pairs := own.clone(), group=ends)
        assert pairs == 1 + size
    assert hvd.allreduce(own, op=hvd.Sum) == total(hvd)
    assert pending.get_future().wait() == [everyones] and everyones == total(hvd)
    assert all(work.wait() for work in works)
    assert received == [((rank - 1) % size + 1) * tag for tag in (1, 2)]


@in_a_group
def test_a_mismatch_names_the_ranks_and_both_shapes(hvd):
    rank, size = hvd.rank(), hvd.size()
    own, shapes = torch.ones(3 if rank else 2), r"shape .*\[2\] on rank 0; \[3\] on rank"
    with pytest.raises(RuntimeError, match=shapes):
        dist.all_reduce(own)
    with pytest.raises(RuntimeError, match=shapes):
        dist.all_gather_single(torch.empty(size * len(own)), own)
    with pytest.raises(RuntimeError, match=shapes):
        dist.broadcast(own, 0, async_op=True).get_future().wait()
    if rank < 2:
        with pytest.raises(RuntimeError, match=shapes):
            dist.recv(own, 0) if rank else dist.send(own, 1)
    work = dist.all_reduce(own, async_op=True)
    eventually(work.is_completed)
    assert not work.is_success() and "Mismatched shape" in str(work.exception())


@in_a_group
def test_an_argument_that_one_rank_has_wrong_fails_on_all_and_shifts_nothing(hvd):
    own, size = torch.tensor([hvd.rank() + 1.0]), hvd.size()
    extra = not hvd.rank()
    with pytest.raises(RuntimeError, match=f"list has {size + 1} entries"):
        dist.all_gather([torch.empty(1) for _ in range(size + extra)], own)
    with pytest.raises(RuntimeError, match="does not hold one of 1 for each"):
        dist.all_gather_single(torch.empty(size + extra), own)
    with pytest.raises(RuntimeError, match="cannot be split"):
        dist.all_to_all_single(torch.empty(size), torch.ones(size + extra))
    with pytest.raises(RuntimeError, match="BXOR takes integers"):
        dist.all_reduce(own if extra else own.int(), dist.ReduceOp.BXOR)
    dist.all_reduce(own)
    assert own == total(hvd)


@in_a_group
def test_what_it_cannot_do_is_refused_by_name(hvd):
    with pytest.raises(ValueError, match="cannot send to itself"):
        dist.isend(torch.ones(1), hvd.rank())
    with pytest.raises(ValueError, match="do not take float8_e5m2"):
        dist.all_reduce(torch.ones(1).to(torch.float8_e5m2))
    with pytest.raises(RuntimeError, match=r"Sparse tensors take only ReduceOp\.SUM"):
        dist.all_reduce(torch.ones(1).to_sparse(), dist.ReduceOp.MAX)
    with pytest.raises(RuntimeError, match="split"):
        dist.split_group(split_ranks=[[0]])
    with pytest.raises(TypeError, match="does not support shrinking"):
        dist.shrink_group([1])
