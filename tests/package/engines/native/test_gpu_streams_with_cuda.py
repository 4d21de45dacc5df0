"""Ops follow the streams of their callers. On a card a fault shows as a wrong value."""

import time

import pytest
import torch

from harness.cards import REHEARSING, keep_busy, over_nccl, take_hazards
from harness.inputs import await_poll, process_sets, total

pytestmark = [pytest.mark.native, pytest.mark.min_ranks(2)]
LENGTH = 1 << 18


def slowly_made(hvd, fw):
    tensor = torch.zeros(LENGTH, device=fw.device)
    keep_busy(0.1 * (hvd.rank() + 1))
    return tensor.add_(hvd.rank() + 1)


def litter(fw):
    """Takes whatever memory the current stream has free, and overwrites it."""
    return [torch.full([LENGTH], -1.0, device=fw.device) for _ in range(4)]


@pytest.mark.parametrize("start", ["allreduce_async", "allreduce_async_"])
@pytest.mark.parametrize("in_background", [False, True])
def test_a_slow_producer_and_a_consumer_on_streams_of_their_own(hvd, fw, start, in_background):
    producer, consumer = torch.cuda.Stream(fw.device), torch.cuda.Stream(fw.device)
    with torch.cuda.stream(producer):
        handle = getattr(hvd, start)(slowly_made(hvd, fw), op=hvd.Sum)
    if in_background:
        await_poll(hvd, handle)
    with torch.cuda.stream(consumer):
        assert (hvd.synchronize(handle) == total(hvd)).all()


def test_an_input_that_is_dropped_is_not_reused_before_it_is_read(hvd, fw):
    result = hvd.allreduce_async(slowly_made(hvd, fw), op=hvd.Sum)
    side = torch.cuda.Stream(fw.device)
    with torch.cuda.stream(side):
        result = hvd.synchronize(result)
    litter(fw)
    with torch.cuda.stream(side):
        assert (result == total(hvd)).all()


def test_a_result_that_is_dropped_is_not_reused_before_it_is_read(hvd, fw):
    side, other = torch.cuda.Stream(fw.device), torch.zeros(LENGTH, device=fw.device)
    handle = hvd.allreduce_async(other + hvd.rank() + 1, op=hvd.Sum)
    await_poll(hvd, handle)
    with torch.cuda.stream(side):
        keep_busy(0.2)
        copy = hvd.synchronize(handle).clone()
    for _ in range(4):
        hvd.allreduce(other)
    side.synchronize()
    assert (copy == total(hvd)).all()


def test_over_nccl_the_host_does_not_wait(hvd, fw):
    if not over_nccl():
        pytest.skip("a staged op needs the values on the host")
    tensor = hvd.allreduce(torch.zeros(LENGTH, device=fw.device))
    hvd.allreduce(tensor.add_(0), op=hvd.Sum).sum().item()  # loading a kernel makes the host wait
    keep_busy(1)
    result = hvd.allreduce(tensor.add_(hvd.rank() + 1), op=hvd.Sum)
    assert not torch.cuda.current_stream().query()
    assert (result == total(hvd)).all()


@pytest.mark.parametrize("op", ["Sum", "Max"])
def test_poll_makes_no_stream_wait_and_is_true_once_the_result_is_there(hvd, fw, op):
    tensor = torch.zeros(LENGTH, device=fw.device)
    hvd.allreduce(tensor.add_(0), op=getattr(hvd, op)).sum().item()
    torch.cuda.synchronize()
    keep_busy(1.0 * (hvd.rank() == 1))
    handle = hvd.allreduce_async_(tensor.add_(hvd.rank() + 1), op=getattr(hvd, op))
    await_poll(hvd, handle)
    assert torch.cuda.current_stream().query() or hvd.rank() == 1
    with torch.cuda.stream(torch.cuda.Stream(fw.device)):
        assert (tensor == (total(hvd) if op == "Sum" else hvd.size())).all()
    hvd.synchronize(handle)


def test_a_process_set_of_one_rank_stays_on_its_card(hvd, fw):
    def collectives(own, alone):
        return [
            hvd.allreduce(own, prescale_factor=2, postscale_factor=3, process_set=alone) / 6,
            hvd.allreduce_(own.clone(), op=hvd.Max, process_set=alone),
            hvd.allreduce(own.int(), process_set=alone).float(),
            hvd.broadcast(own, hvd.rank(), process_set=alone),
            hvd.allgather(own, process_set=alone),
            hvd.reducescatter(own, process_set=alone),
            hvd.alltoall(own, process_set=alone),
        ]

    values = [[hvd.rank() + 1.0, -2.0], [3.0, 4.0]]
    with process_sets(hvd, *([rank] for rank in range(hvd.size()))) as sets:
        own = fw.tensor(values, "float32").t()
        collectives(own, sets[hvd.rank()])  # loading a kernel makes the host wait
        keep_busy(1)
        results = collectives(own, sets[hvd.rank()])
        assert not torch.cuda.current_stream().query()
        own.zero_()
        assert [result.t().tolist() for result in results] == [values] * len(results)


@pytest.mark.parametrize("state", ["queued", "in flight"])
def test_the_program_can_capture_a_graph_beside_an_op(hvd, fw, state):
    """The watchdog looks at an op that is queued. Rank 0's engine queues one that is in flight."""
    own, graph = torch.full([LENGTH], hvd.rank() + 1.0, device=fw.device), torch.cuda.CUDAGraph()
    given = hvd.allreduce(own * 2, op=hvd.Sum)
    if state == "in flight":
        torch.cuda.synchronize()
        time.sleep(0.3 * bool(hvd.rank()))
    handle = hvd.allreduce_async(own, op=hvd.Sum)
    if state == "queued":
        await_poll(hvd, handle)
    with torch.cuda.graph(graph):
        doubled = given * 2
        time.sleep(0.6 if hvd.rank() == 0 else 0.15)
    given.copy_(hvd.synchronize(handle))
    graph.replay()
    assert (hvd.allreduce(doubled) == 2 * total(hvd)).all()


def test_starting_a_staged_op_does_not_wait(hvd, fw):
    tensor = hvd.allreduce(torch.zeros(LENGTH, device=fw.device), op=hvd.Max).add_(0)
    keep_busy(1)
    handle = hvd.allreduce_async(tensor.add_(hvd.rank()), op=hvd.Max)
    assert not torch.cuda.current_stream().query()
    assert (hvd.synchronize(handle) == hvd.size() - 1).all()


@pytest.mark.skipif(not REHEARSING, reason="it tests the simulation")
def test_the_simulated_gpu_finds_a_race_a_reuse_and_a_mix_of_devices(hvd, fw):
    tensor, side = torch.ones(4, device=fw.device), torch.cuda.Stream(fw.device)
    with torch.cuda.stream(side):
        tensor.neg_()
    with pytest.raises(RuntimeError, match="same device"):
        tensor + torch.ones(4)
    del tensor
    found = "".join(take_hazards())
    assert "neg_ races" in found and "memory was freed" in found
