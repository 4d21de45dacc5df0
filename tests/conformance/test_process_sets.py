"""Collectives among some of the ranks."""

import itertools
import random

import numpy as np
import pytest

from harness.inputs import process_sets, total

pytestmark = pytest.mark.min_ranks(2)


def test_collectives_within_a_set(hvd, fw):
    ranks = list(range(1, hvd.size()))
    with process_sets(hvd, ranks) as (subset,):
        assert (subset.size(), subset.ranks, subset.included()) == (
            len(ranks),
            ranks,
            hvd.rank() > 0,
        )
        tensor, within = fw.tensor([float(hvd.rank())] * len(ranks)), {"process_set": subset}
        if subset.included():
            assert subset.rank() == hvd.rank() - 1
            fw.check(hvd.allreduce(tensor, **within), [np.mean(ranks)] * len(ranks), 1e-12)
            fw.check(hvd.broadcast(tensor, ranks[-1], **within), [ranks[-1]] * len(ranks))
            fw.check(hvd.allgather(tensor, **within), np.repeat(ranks, len(ranks)))
            fw.check(hvd.alltoall(tensor, **within), ranks)
            fw.check(hvd.reducescatter(tensor, **within), [np.mean(ranks)], 1e-12)
            assert hvd.broadcast_object(hvd.rank(), ranks[-1], **within) == ranks[-1]
            hvd.barrier(**within)
            with pytest.raises(ValueError, match="Invalid root rank 0"):
                hvd.broadcast(tensor, 0, name="outside", **within)
        else:
            with pytest.raises(ValueError, match="not a member"):
                hvd.allreduce(tensor, **within)
        fw.check(hvd.allreduce(fw.tensor([hvd.rank() + 1.0]), op=hvd.Sum), [total(hvd)])


def test_overlapping_sets_share_a_name_in_any_order(hvd, fw):
    everyone = range(hvd.size())
    pairs = list(itertools.combinations(everyone, min(2, hvd.size() - 1)))
    with process_sets(hvd, *pairs) as subsets:
        own = [subset for subset in (*subsets, hvd.global_process_set) if subset.included()]
        for turn in range(5):
            random.Random(turn * 10 + hvd.rank()).shuffle(own)
            tensor = fw.tensor(np.full(100_000, 2.0 ** hvd.rank() + turn))
            handles = [
                hvd.allreduce_async(tensor, name="x", op=hvd.Sum, process_set=s) for s in own
            ]
            for subset, handle in zip(own, handles):
                expected = sum(2**rank + turn for rank in subset.ranks)
                fw.check(hvd.synchronize(handle), np.full(100_000, expected))


def test_only_registered_sets_can_be_used(hvd, fw):
    with process_sets(hvd, [0]) as (removed,), pytest.raises(ValueError, match="duplicate"):
        hvd.add_process_set([0])
    assert not hvd.remove_process_set(removed)
    assert not hvd.remove_process_set(hvd.global_process_set)
    for unknown in [removed, hvd.ProcessSet([0, 1])]:
        with pytest.raises(ValueError, match="add_process_set"):
            hvd.allreduce(fw.tensor([1.0]), process_set=unknown)
    for ranks in [[], [0, 0], [-1], [hvd.size()], "ab"]:
        with pytest.raises(ValueError, match="ranks"):
            hvd.add_process_set(ranks)


@pytest.mark.native
def test_ranks_that_add_different_sets_all_fail(hvd):
    with pytest.raises(hvd.HorovodInternalError, match=r"add \[1\] on rank 1"):
        hvd.add_process_set([hvd.rank()])
