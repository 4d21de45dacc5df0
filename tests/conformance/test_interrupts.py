"""An exception, as from Ctrl-C, ends a call that waits for a late peer, and the job goes on."""

import numpy as np
import pytest

from harness.inputs import process_sets, total
from harness.interrupts import interrupted, meet, unless_abandoned_by

pytestmark = [
    pytest.mark.native,
    pytest.mark.frameworks("numpy", "torch"),
    pytest.mark.min_ranks(2),
]
small_and_large = pytest.mark.parametrize("length", [1, 100_000])


def filled(fw, length, value):
    return fw.variable(np.full(length, float(value)))


@small_and_large
@pytest.mark.parametrize("name", [None, "x"])
def test_an_abandoned_op_leaves_its_tensor_alone_and_a_retry_is_the_next_op(hvd, fw, length, name):
    rank = hvd.rank()
    for victim in (0, hvd.size() - 1):
        tensor, again = filled(fw, length, rank + 1), filled(fw, length, 1000 * (rank + 1))
        if rank == victim:
            with interrupted():
                hvd.allreduce_(tensor, name=name, op=hvd.Sum)
            tensor[:] = 100
            retry = hvd.allreduce_async_(again, name=name, op=hvd.Sum)
        meet(hvd, fw)
        if rank != victim:
            with unless_abandoned_by(victim):
                fw.check(hvd.allreduce_(tensor, name=name, op=hvd.Sum), np.full(length, total(hvd)))
            retry = hvd.allreduce_async_(again, name=name, op=hvd.Sum)
        fw.check(hvd.synchronize(retry), np.full(length, 1000 * total(hvd)))
        if rank == victim:
            fw.check(tensor, np.full(length, 100))


@pytest.mark.parametrize(
    "kind", ["broadcast", "allgather", "alltoall", "reducescatter", "reduce", "gather", "scatter"]
)
def test_no_peer_sees_what_the_program_writes_after_an_interrupt(hvd, fw, kind):
    rank, size, share = hvd.rank(), hvd.size(), 20_000
    tensor = filled(fw, size * share, rank + 1)
    root = {"broadcast": [0], "scatter": [0], "reduce": [1], "gather": [1]}.get(kind, [])
    expected = {
        "broadcast": np.ones(size * share),
        "allgather": np.repeat(np.arange(size) + 1, size * share),
        "alltoall": np.repeat(np.arange(size) + 1, share),
        "reducescatter": np.full(share, total(hvd) / size),
        "reduce": np.full(size * share, total(hvd) / size),
        "gather": np.repeat(np.arange(size) + 1, size * share),
        "scatter": np.ones(share),
    }[kind]
    if rank == 0:
        with interrupted():
            getattr(hvd, kind)(tensor, *root)
        tensor[:] = 100
    meet(hvd, fw)
    if rank:
        with unless_abandoned_by(0):
            result = getattr(hvd, kind)(tensor, *root)
            if root != [1] or rank == 1:
                fw.check(result, expected, 1e-12)
    fw.check(hvd.allreduce(filled(fw, 1, rank + 1), op=hvd.Sum), [total(hvd)])


@pytest.mark.min_ranks(3)
def test_an_op_that_is_interrupted_behind_another_keeps_its_number(hvd, fw):
    rank = hvd.rank()
    tensor = filled(fw, 4, rank + 1)
    with process_sets(hvd, [0, 1]) as (pair,):
        if rank == 0:
            first = hvd.allreduce_async_(tensor, op=hvd.Sum, process_set=pair)
            with interrupted():
                hvd.allreduce_(tensor, op=hvd.Sum)
        meet(hvd, fw)
        if rank == 1:
            hvd.allreduce_(tensor, op=hvd.Sum, process_set=pair)
        if rank:
            with unless_abandoned_by(0):
                fw.check(hvd.allreduce_(tensor, op=hvd.Sum), [total(hvd) + 3] * 4)
        fw.check(hvd.allreduce(filled(fw, 4, rank + 1), op=hvd.Sum), [total(hvd)] * 4)
        if rank == 0:
            fw.check(hvd.synchronize(first), [3] * 4)


@small_and_large
def test_an_abandoned_send_keeps_its_place_among_the_messages(hvd, fw, length):
    last = hvd.size() - 1
    if hvd.rank() == 0:
        tensor = filled(fw, length, 1)
        with interrupted():
            hvd.send(tensor, last)
        tensor[:] = 100
    meet(hvd, fw)
    if hvd.rank() == 0:
        hvd.send(filled(fw, length, 2), last)
    elif hvd.rank() == last:
        with unless_abandoned_by(0):
            fw.check(hvd.recv(0), np.full(length, 1))
        fw.check(hvd.recv(0), np.full(length, 2))


@small_and_large
@pytest.mark.parametrize("name", [None, "x"])
def test_an_interrupted_recv_loses_no_message(hvd, fw, length, name):
    last = hvd.size() - 1
    for _ in range(2 * (hvd.rank() == last)):
        with interrupted():
            hvd.recv(0, name=name)
    meet(hvd, fw)
    for value in (1, 2):
        if hvd.rank() == 0:
            hvd.send(filled(fw, length, value), last, name=name)
        elif hvd.rank() == last:
            fw.check(hvd.recv(0, name=name), np.full(length, value))


@small_and_large
def test_an_interrupted_synchronize_may_be_called_again(hvd, fw, length):
    rank = hvd.rank()
    tensor = filled(fw, length, rank + 1)
    if rank == 0:
        summing, receiving = hvd.allreduce_async_(tensor, op=hvd.Sum), hvd.recv_async(1)
        for handle in (summing, receiving):
            with interrupted():
                hvd.synchronize(handle)
    meet(hvd, fw)
    if rank:
        summing = hvd.allreduce_async_(tensor, op=hvd.Sum)
    fw.check(hvd.synchronize(summing), np.full(length, total(hvd)))
    if rank == 0:
        fw.check(hvd.synchronize(receiving), np.full(length, total(hvd)))
    elif rank == 1:
        hvd.send(tensor, 0)
