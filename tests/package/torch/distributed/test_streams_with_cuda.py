"""The torch.distributed backend on a card: its results, and what it makes the streams wait for."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

from harness.cards import calls, keep_busy
from harness.distributed_calls import CASES, Side
from harness.inputs import total
from harness.programs import eventually
from harness.sharding import in_a_group
from harness.torch_training import assert_same_weights, loss_on, make_model, plain_sgd, train

pytestmark = [pytest.mark.native, pytest.mark.min_ranks(2)]
LENGTH = 1 << 16
LATE_SECONDS = 1.5
COLLECTIVES = [
    *("all_reduce", "all_reduce_of_odd_tensors", "reduce", "broadcast", "all_gather"),
    *("gather_and_scatter", "reduce_scatter", "all_to_all_single", "coalesced_forms"),
]


class SideOnACard(Side):
    """Makes each call on copies of its tensors, with the same strides."""

    device = None

    def _copy(self, tensor):
        form = {"dtype": tensor.dtype, "device": self.device}
        return torch.empty_strided(tensor.shape, tensor.stride(), **form).copy_(tensor.detach())

    def __call__(self, function, *arguments, **options):
        copies = tree_map_only(torch.Tensor, self._copy, arguments)
        super().__call__(function, *copies, **options)
        for tensor, copy in zip(tree_leaves(arguments), tree_leaves(copies)):
            if isinstance(tensor, torch.Tensor):
                tensor.detach().copy_(copy)
        return arguments[0]


@in_a_group
def test_each_collective_gives_what_gloo_does_on_the_host(hvd, fw):
    ours, gloo = SideOnACard(dist.group.WORLD), Side(dist.new_group(backend="gloo"))
    ours.device = fw.device
    for name in COLLECTIVES:
        assert_close({name: CASES[name](ours)}, {name: CASES[name](gloo)}, rtol=0, atol=0)


@in_a_group
def test_messages_around_a_ring(hvd, fw):
    rank, size = hvd.rank(), hvd.size()
    received = torch.zeros(3, 2, device=fw.device).t()
    keep_busy(0.1)
    sent = torch.full([2, 3], rank + 1.0, device=fw.device)
    for work in [dist.isend(sent, (rank + 1) % size), dist.irecv(received, (rank - 1) % size)]:
        work.wait()
    sent.zero_()
    assert (received == (rank - 1) % size + 1).all()


def start_gathering(hvd, fw):
    """Its outputs are filled by copies, which follow the op."""
    parts = [torch.zeros(LENGTH, device=fw.device) for _ in range(hvd.size())]
    own = torch.full([LENGTH], hvd.rank() + 1.0, device=fw.device)
    return dist.all_gather(parts, own, async_op=True), parts


def is_current_stream_free():
    passed = torch.cuda.current_stream().record_event()
    time.sleep(0.2)
    return passed.query()


@pytest.mark.parametrize("way", ["work", "future", "callback", "is_completed"])
@in_a_group
def test_each_way_to_wait_serves_the_stream_that_is_current(hvd, fw, way):
    with torch.cuda.stream(torch.cuda.Stream(fw.device)):
        keep_busy(0.1 * (hvd.rank() + 1))
        work, parts = start_gathering(hvd, fw)
    with torch.cuda.stream(torch.cuda.Stream(fw.device)):
        if way == "callback":
            parts = [work.get_future().then(lambda done: sum(done.value())).wait()]
        elif way == "is_completed":
            eventually(work.is_completed)
        else:
            (work if way == "work" else work.get_future()).wait()
        assert (sum(parts) == total(hvd)).all()


@pytest.mark.frameworks("cuda-nccl")
@in_a_group
def test_only_a_wait_holds_up_the_stream_and_only_for_its_own_op(hvd, fw):
    for _ in range(2):  # loading a kernel makes the host wait
        start_gathering(hvd, fw)[0].wait()
    torch.cuda.synchronize()
    earlier, _ = start_gathering(hvd, fw)
    keep_busy(LATE_SECONDS * (hvd.rank() == 1))
    work, parts = start_gathering(hvd, fw)
    eventually(work.get_future().done)
    earlier.wait()
    assert not work.is_completed()
    assert hvd.rank() == 1 or is_current_stream_free()
    work.wait()
    assert not torch.cuda.current_stream().query()
    assert (sum(parts) == total(hvd)).all()


@in_a_group
def test_a_wait_keeps_the_input_of_an_op_that_has_no_output(hvd, fw):
    """The other ranks' gathers have ended on the host before they are waited for."""
    work, parts = start_gathering(hvd, fw)
    work.wait()
    parts[-1].zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream(fw.device)):
        keep_busy(LATE_SECONDS * (hvd.rank() == 0))
        own = torch.full([LENGTH], hvd.rank() + 1.0, device=fw.device)
        work = dist.gather(own, None if hvd.rank() else parts, 0, async_op=True)
        eventually(work.get_future().done)
        work.wait()
        own.zero_()
        assert hvd.rank() or (sum(parts) == total(hvd)).all()
    torch.cuda.synchronize()


@in_a_group
def test_after_a_barrier_the_earlier_ops_have_their_results(hvd, fw):
    keep_busy(0.1 * (hvd.rank() + 1))
    own = torch.full([LENGTH], hvd.rank() + 1.0, device=fw.device)
    dist.all_reduce(own, async_op=True)
    dist.barrier()
    assert (own == total(hvd)).all()


@pytest.mark.parametrize("hook", [None, "in Python"])
@pytest.mark.frameworks("cuda-nccl")
@in_a_group
def test_ddps_backward_pass_goes_on_while_a_bucket_waits_for_a_late_card(hvd, fw, hook):
    model, reference = make_model().to(fw.device), make_model().to(fw.device)
    ddp = DistributedDataParallel(model, bucket_cap_mb=1e-5)
    if hook:
        ddp.register_comm_hook(None, allreduce_hook)
    optimizer, were_free = plain_sgd(model.parameters()), []
    train(ddp, optimizer, [hvd.rank()], range(2))  # in which it makes its final buckets

    def look(grad):
        eventually(lambda: calls["allreduce"] > before)
        time.sleep(0.1)  # for the future to complete
        were_free.append(is_current_stream_free())

    optimizer.zero_grad()
    model[0].weight.register_hook(look)
    loss = loss_on(ddp, [hvd.rank()], 2)
    torch.cuda.synchronize()
    before = calls["allreduce"]
    keep_busy(LATE_SECONDS * (hvd.rank() == 1))
    loss.backward()
    optimizer.step()
    assert were_free == [True] or hvd.rank() == 1
    train(reference, plain_sgd(reference.parameters()), range(hvd.size()))
    assert_same_weights([model], [reference])


@in_a_group
def test_the_program_can_capture_a_graph_while_outputs_are_filled(hvd, fw):
    given, graph = torch.ones(LENGTH, device=fw.device).mul(2), torch.cuda.CUDAGraph()
    start_gathering(hvd, fw)[0].wait()
    torch.cuda.synchronize()
    time.sleep(0.3 * bool(hvd.rank()))
    work, parts = start_gathering(hvd, fw)
    future = work.get_future().then(lambda done: sum(done.value()))
    with torch.cuda.graph(graph):
        doubled = given * 2
        eventually(future.done)
    given.copy_(future.wait())
    graph.replay()
    assert (doubled == 2 * total(hvd)).all() and (parts[-1] == hvd.size()).all()
