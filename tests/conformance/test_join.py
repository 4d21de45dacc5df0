"""Ranks that run out of work at different times."""

import time

import numpy as np
import pytest

from harness.inputs import total

pytestmark = pytest.mark.not_on_horovod("mxnet")


def test_join_returns_the_last_rank_and_can_be_repeated(hvd):
    for last in range(hvd.size()):
        hvd.barrier()
        if hvd.rank() == last:
            time.sleep(0.3)
        assert hvd.join() == last


@pytest.mark.parametrize("length", [1, 50_000])
def test_joined_ranks_add_nothing_but_count_toward_the_average(hvd, fw, length):
    tensor = fw.tensor(np.full(length, hvd.rank() + 1.0))
    for step in range(hvd.rank() + 1):
        expected = np.full(length, sum(range(step + 1, hvd.size() + 1)))
        fw.check(hvd.allreduce(tensor, op=hvd.Sum), expected)
        fw.check(hvd.allreduce(tensor), expected / hvd.size(), 1e-12)
        for result in hvd.grouped_allreduce([tensor, tensor], op=hvd.Sum):
            fw.check(result, expected)
    hvd.join()
    fw.check(hvd.allreduce(tensor, op=hvd.Sum), np.full(length, total(hvd)))  # unnamed, in step


@pytest.mark.native
@pytest.mark.min_ranks(2)
def test_joined_ranks_do_not_affect_min_max_or_product(hvd, fw):
    if hvd.rank():
        tensor, present = fw.tensor([hvd.rank() + 1.0]), np.arange(2.0, hvd.size() + 1)
        fw.check(hvd.allreduce(tensor, op=hvd.Min), [2])
        fw.check(hvd.allreduce(-tensor, op=hvd.Max), [-2])
        fw.check(hvd.allreduce(tensor, op=hvd.Product), [present.prod()])
    hvd.join()


@pytest.mark.min_ranks(2)
@pytest.mark.parametrize("kind", ["allgather", "broadcast", "alltoall", "reducescatter"])
def test_other_collectives_fail_while_a_rank_has_joined(hvd, fw, kind):
    if hvd.rank():
        # A shape of its own, as Horovod crashes here if its cache holds the same op.
        tensor = fw.tensor(np.ones((hvd.size(), 13)))
        with pytest.raises(fw.failure, match="not supported"):
            options = {"root_rank": 1} if kind == "broadcast" else {}
            fw.numpy(getattr(hvd, kind)(tensor, **options))
    hvd.join()


@pytest.mark.native
@pytest.mark.min_ranks(2)
def test_a_reused_allgather_name_fails_the_same_way(hvd, fw):
    tensor = fw.tensor([hvd.rank()])
    for _ in range(3):
        fw.check(hvd.allgather(tensor, name="reused"), range(hvd.size()))
    if hvd.rank():
        with pytest.raises(fw.failure, match=r"rank 0 called join\(\)"):
            fw.numpy(hvd.allgather(tensor, name="reused"))
    hvd.join()
