"""Time limits."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from harness.inputs import total
from harness.programs import eventually
from harness.sharding import in_a_group

pytestmark = pytest.mark.min_ranks(2)

LIMIT = timedelta(seconds=0.7)  # in which the waiting ranks learn who is missing
WAYS_TO_WAIT = {
    "blocking": dist.all_reduce,
    "work": lambda *given, **named: dist.all_reduce(*given, **named, async_op=True).wait(),
    "future": lambda *given, **named: (
        dist.all_reduce(*given, **named, async_op=True).get_future().wait()
    ),
}


@pytest.mark.parametrize("way", WAYS_TO_WAIT)
@in_a_group
def test_a_groups_timeout_ends_the_op_on_every_rank(hvd, way):
    group, own = dist.new_group(timeout=LIMIT), torch.tensor([hvd.rank() + 1.0])
    if not hvd.rank():
        with pytest.raises(RuntimeError, match=r"op 0' has timed out after 0\.7 s, waiting for"):
            WAYS_TO_WAIT[way](own, group=group)
    dist.barrier()
    group.set_timeout(timedelta(minutes=5))
    if hvd.rank():
        with pytest.raises(RuntimeError, match=r"interrupted on rank 0, .* by its timeout"):
            dist.all_reduce(own, group=group)
    time.sleep(0.2 * hvd.rank())  # so that rank 0's future needs the thread of the callbacks
    eventually(dist.all_reduce(own, group=group, async_op=True).get_future().done)
    assert own == total(hvd)


@in_a_group
def test_a_waits_own_timeout_leaves_the_op_going(hvd):
    own = torch.tensor([hvd.rank() + 1.0])
    if not hvd.rank():
        work = dist.all_reduce(own, async_op=True)
        with pytest.raises(RuntimeError, match="timed out"):
            work.wait(timedelta(seconds=0.05))
    hvd.barrier()
    dist.all_reduce(own) if hvd.rank() else work.wait()
    assert own == total(hvd)


@in_a_group
def test_a_monitored_barrier_goes_by_the_clock_of_rank_0_and_names_who_is_missing(hvd):
    store = dist.group.WORLD.get_group_store()
    time.sleep(0.3 * (not hvd.rank()))
    dist.monitored_barrier(timeout=timedelta(seconds=0.01 if hvd.rank() else 100))
    if not hvd.rank():
        others = ", ".join(map(str, range(1, hvd.size())))
        with pytest.raises(RuntimeError, match=rf"waiting for ranks? {others}\."):
            dist.monitored_barrier(timeout=2 * LIMIT, wait_all_ranks=True)
        store.set("given up", "")
    store.wait(["given up"])
    if hvd.rank():
        with pytest.raises(RuntimeError, match="interrupted on rank 0"):
            dist.monitored_barrier()


@in_a_group
def test_a_recv_from_any_rank_that_times_out_takes_no_later_message(hvd):
    group, tensor = dist.new_group(timeout=timedelta(seconds=0.1)), torch.tensor([hvd.rank() + 1.0])
    if not hvd.rank():
        with pytest.raises(RuntimeError, match=r"recv from any rank .* has timed out"):
            dist.recv(torch.empty(1), group=group)
    group.set_timeout(timedelta(minutes=5))
    dist.barrier()
    if hvd.rank() == 1:
        dist.send(tensor, 0, group)
    elif not hvd.rank():
        assert (dist.recv(tensor, group=group), tensor) == (1, 2)
