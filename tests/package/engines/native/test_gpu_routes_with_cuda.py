"""Which ops go over NCCL, and with how many calls and communicators."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from harness.cards import calls, options, over_nccl
from harness.inputs import everyone, process_sets, total

pytestmark = [pytest.mark.native, pytest.mark.min_ranks(2)]


def nccl_calls(hvd, fw, collective):
    """The result, and the calls that it took once connected."""
    hvd.allreduce(fw.tensor([1.0]))
    before = calls.copy()
    return collective(), dict(calls - before)


def test_the_route_is_the_one_that_was_asked_for(hvd, fw):
    result, made = nccl_calls(hvd, fw, lambda: hvd.allreduce(fw.tensor([hvd.rank() + 1.0])))
    assert made == ({"allreduce": 1} if over_nccl() else {})
    assert result.device == fw.device
    fw.check(result, [total(hvd) / hvd.size()])


@pytest.mark.frameworks("cuda-nccl")
def test_nccls_stream_has_a_high_priority(hvd, fw):
    hvd.allreduce(fw.tensor([1.0]))
    assert options and all(each.is_high_priority_stream for each in options)


def test_each_collective_is_one_call_even_for_uneven_shares(hvd, fw):
    rank, size = hvd.rank(), hvd.size()
    inputs = fw.tensor(everyone(hvd, (2 * size + 1, 3)))
    own, summed = inputs[rank], inputs.sum(0)
    cases = {
        "allreduce": (lambda: hvd.grouped_allreduce([own, own.t()], op=hvd.Sum)[1], summed.t()),
        "broadcast": (lambda: hvd.broadcast_(own > 0, size - 1), inputs[-1] > 0),
        "_allgather_base": (
            lambda: hvd.allgather(own[rank:]),
            torch.cat([inputs[r, r:] for r in range(size)]),
        ),
        "_reduce_scatter_base": (
            lambda: hvd.reducescatter(own, op=hvd.Sum),
            summed.tensor_split(size)[rank],
        ),
        "alltoall_base": (lambda: hvd.alltoall(own[:size]), inputs[:, rank]),
    }
    for name, (collective, expected) in cases.items():
        result, made = nccl_calls(hvd, fw, collective)
        assert_close(result, expected)
        assert made == ({name: 1} if over_nccl() else {})


def test_what_nccl_would_get_wrong_is_staged(hvd, fw):
    own = fw.tensor([float("nan") if hvd.rank() else 1.0, hvd.rank()])
    result, made = nccl_calls(hvd, fw, lambda: hvd.allreduce(own, op=hvd.Max))
    assert not made
    assert_close(result, hvd.allreduce(own.cpu(), op=hvd.Max).to(fw.device), equal_nan=True)


def test_an_average_of_large_halves_does_not_overflow(hvd, fw):
    fw.check(hvd.allreduce(fw.tensor([60000], "float16")), [60000], rtol=1e-3)


def test_an_average_of_halves_has_no_bias(hvd, fw):
    """NCCL's own average would multiply by a third, which is 0.2% too large in bfloat16."""
    own = fw.tensor([255 * (hvd.rank() == 0)], "bfloat16")
    fw.check(hvd.allreduce(own), [255 / hvd.size()])


def test_a_group_may_mix_the_card_and_the_host(hvd, fw):
    own = fw.tensor([hvd.rank() + 1.0])
    results = hvd.grouped_allreduce([own.cpu(), own], op=hvd.Sum)
    assert [result.is_cuda for result in results] == [False, True]
    assert [result.item() for result in results] == [total(hvd)] * 2


def test_alltoall_returns_its_counts_where_the_splits_are(hvd, fw):
    rows, splits = fw.tensor([hvd.rank()] * hvd.size()), fw.tensor([1] * hvd.size(), "int32")
    for given in (splits, splits.cpu()):
        for _, counts in (
            hvd.alltoall(rows, given),
            hvd.synchronize(hvd.alltoall_async(rows, given)),
        ):
            assert_close(counts, given)


def test_no_history_of_joins_adds_a_communicator(hvd, fw):
    hvd.allreduce(fw.tensor([1.0]))
    before = calls["communicators"]
    for first_to_join in range(hvd.size()):
        if hvd.rank() != first_to_join:
            result = hvd.allreduce(fw.tensor([hvd.rank() + 1.0]), op=hvd.Sum)
            fw.check(result, [total(hvd) - first_to_join - 1])
        hvd.join()
    assert calls["communicators"] == before


def test_a_process_sets_communicator_ends_with_it(hvd, fw):
    if hvd.size() < 3 or not over_nccl():
        pytest.skip("needs NCCL, and a set of several ranks that is not the whole job")
    from hvdbind.transports.nccl import Communicator as Communicator

    spy = {"autospec": True, "side_effect": Communicator.shut_down}
    with mock.patch.object(Communicator, "shut_down", **spy) as shut_down:
        with process_sets(hvd, [0, 2]) as (ends,):
            if included := ends.included():
                result = hvd.allreduce(fw.tensor([hvd.rank() + 1.0]), process_set=ends)
        assert shut_down.call_count == included
    if included:
        fw.check(result, [2])


def test_a_collective_refuses_to_be_captured_in_a_graph(hvd, fw):
    own = fw.tensor([1.0])
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        captured = own * 2
        with pytest.raises(ValueError, match="cannot be captured in a CUDA graph"):
            hvd.allreduce(captured)
    fw.check(hvd.allreduce(own), [1])
