"""Ops that a future's callback starts."""

import os
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from harness.inputs import total
from harness.sharding import in_a_group
from harness.torch_training import momentum_sgd, train

pytestmark = pytest.mark.min_ranks(2)

CHAINS = {
    "first": lambda future: future,
    "second": lambda future: future.then(lambda done: done.value()),
    "collected": lambda future: torch.futures.collect_all([future]),
}


@pytest.mark.parametrize("chain", CHAINS)
@in_a_group
def test_callbacks_pair_in_whichever_order_they_run(hvd, chain):
    """Rank 0's run in threads, and last to first. The others' run at once, in order."""
    turns = [threading.Event() for _ in range(3)]

    def follow(index):
        def add_up(_):
            if not hvd.rank() and index + 1 < len(turns):
                assert turns[index + 1].wait(60)
            work = dist.all_reduce(
                own := torch.tensor(10.0**index * (hvd.rank() + 1)), async_op=True
            )
            turns[index].set()
            return own, work

        work = dist.all_reduce(torch.ones(1), async_op=True)
        if hvd.rank():
            work.wait()
        return CHAINS[chain](work.get_future()).then(add_up)

    if hvd.rank():
        hvd.barrier()
    futures = list(map(follow, range(3)))
    if not hvd.rank():
        hvd.barrier()
    dist.all_reduce(later := torch.tensor(-1.0))
    results = [future.wait() for future in futures]
    assert all(work.wait() for _, work in results)
    assert [own for own, _ in results] == [total(hvd) * 10**index for index in range(3)]
    assert later == -hvd.size()


@in_a_group
def test_powersgd_with_several_buckets_does_not_depend_on_overlap(hvd):
    def weights(hook):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(4, 32), *(torch.nn.Linear(32, 32) for _ in range(6))]
        inner = torch.nn.Sequential(*layers, torch.nn.Linear(32, 2)).double()
        model = DistributedDataParallel(inner, bucket_cap_mb=0.004)
        state = powerSGD_hook.PowerSGDState(None, 2, start_powerSGD_iter=2)
        model.register_comm_hook(state, hook)
        train(model, momentum_sgd(model.parameters()), [hvd.rank()], range(6))
        assert len(state.error_dict) > 3
        return inner.state_dict()

    def one_at_a_time(state, bucket):
        future = powerSGD_hook.powerSGD_hook(state, bucket)
        future.wait()
        return future

    def jittery(state, bucket):
        time.sleep(0.002 * ((bucket.index() + hvd.rank()) % 2))
        return powerSGD_hook.powerSGD_hook(state, bucket)

    with mock.patch.dict(os.environ, HVDBIND_OVERLAP="1"):
        assert_close(weights(jittery), weights(one_at_a_time), rtol=0, atol=0)
