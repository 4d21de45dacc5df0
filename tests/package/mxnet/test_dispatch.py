"""Collectives in MXNet's dependency engine."""

import random
from unittest import mock

import mxnet as mx
import numpy as np
import pytest

from harness.gluon import weight_of
from harness.inputs import total


def test_a_name_is_free_after_any_way_of_waiting_for_its_op(hvd, fw):
    def start(form=hvd.allreduce_async):
        own = mx.nd.full(2, hvd.rank() + 1.0)
        handles.append(form(own, name="again", op=hvd.Sum))
        return own

    handles = []
    start()
    mx.nd.waitall()
    start(hvd.allreduce_async_).asnumpy()
    start()
    while not hvd.poll(handles[-1]):
        pass
    if hvd.engine_name() != "horovod":  # which refuses two ops under one name
        hvd.allreduce(start(), name="again").asnumpy()
    start()
    for handle in handles:
        fw.check(hvd.synchronize(handle), [total(hvd)] * 2)


def test_ops_do_not_block_so_ranks_may_issue_them_in_any_order(hvd, fw):
    arrays = [mx.nd.full(5, number * (hvd.rank() + 1)) for number in range(50)]
    for number in random.Random(hvd.rank()).sample(range(50), 50):
        hvd.allreduce_(arrays[number], name=f"any{number}", op=hvd.Sum, priority=-number)
    fw.check(mx.nd.stack(*arrays)[:, 0], np.arange(50) * total(hvd))


def test_earlier_readers_see_the_old_values_and_later_ones_the_new(hvd, fw):
    array, slow = mx.nd.full((300, 300), hvd.rank() + 1), mx.nd.eye(300)
    for _ in range(20):
        slow = mx.nd.dot(slow, slow)
    before = mx.nd.dot(slow, array)
    hvd.allreduce_(array, op=hvd.Sum)
    after = array * 1
    fw.check(before, np.full((300, 300), hvd.rank() + 1))
    fw.check(after, np.full((300, 300), total(hvd)))


@pytest.mark.native
def test_ops_under_one_name_keep_the_programs_order(hvd, fw):
    arrays = [mx.nd.eye(200) * factor * (hvd.rank() + 1) for factor in (1, 10)]
    for _ in range(20):  # a different one comes late on each rank
        arrays[hvd.rank() % 2] = mx.nd.dot(arrays[hvd.rank() % 2], mx.nd.eye(200))
    first, second = (hvd.allreduce(array, name="reused", op=hvd.Sum) for array in arrays)
    fw.check(mx.nd.stack(first[0, 0], second[0, 0]).reshape(-1), [total(hvd), 10 * total(hvd)])


@pytest.mark.native
def test_a_rank_that_brings_no_array_gets_the_kind_that_its_program_uses(hvd, fw):
    with mx.util.np_array(True):
        whole = mx.np.arange(hvd.size()) if hvd.rank() == 0 else None
        share = hvd.scatter(whole, 0)
    assert isinstance(share, mx.np.ndarray)
    fw.check(share, [hvd.rank()])


@pytest.mark.min_ranks(2)
def test_a_failure_is_raised_when_a_result_is_read(hvd, fw):
    derived = hvd.allreduce(mx.nd.ones(hvd.rank() + 1), name="uneven") * 2
    with pytest.raises(mx.MXNetError, match="Mismatched"):
        derived.asnumpy()
    fw.check(hvd.allreduce(mx.nd.ones(1), name="uneven", op=hvd.Sum), [hvd.size()])


@pytest.mark.native
@pytest.mark.min_ranks(2)
def test_an_input_that_failed_on_one_rank_fails_the_op_on_all(hvd):
    array = mx.nd.random.normal(0, 1 if hvd.rank() else -1, 3)
    with pytest.raises(mx.MXNetError, match="failed on rank 0" if hvd.rank() else "scale"):
        hvd.allreduce(array, name="tainted").asnumpy()


@pytest.mark.native
def test_arrays_in_a_layout_of_onednns_and_of_the_numpy_interface(hvd):
    convolution = mx.gluon.nn.Conv2D(32, 3)
    convolution.initialize(mx.init.One())
    output = convolution(mx.nd.arange(16 * 25).reshape(1, 16, 5, 5) * (hvd.rank() + 1))
    summed = hvd.allreduce(output, op=hvd.Sum)
    np.testing.assert_allclose(summed.asnumpy(), output.asnumpy() / (hvd.rank() + 1) * total(hvd))
    assert isinstance(hvd.allgather(mx.np.ones(2)), mx.np.ndarray)


@pytest.mark.native
def test_a_rank_that_exits_without_reading_still_does_its_part(programs):
    programs.job(
        2,
        """
        import time, mxnet as mx, hvdbind.mxnet as hvd
        hvd.init()
        time.sleep(hvd.rank())
        array = mx.nd.ones(100_000)
        for _ in range(3):
            hvd.allreduce_(array, op=hvd.Sum)
        assert hvd.rank() == 0 or array[0].asscalar() == 8
        """,
    )


def test_a_numpy_that_is_too_new_is_named_with_the_pin(programs):
    source = """
        import numpy
        numpy.__version__ = "1.26.0"
        del numpy.__getattr__  # which serves the old aliases
        import hvdbind.mxnet
        """
    ran = programs.python(source, status=1)
    assert "NumPy 1.26.0 is too new for MXNet" in ran.stderr and "'numpy<1.24'" in ran.stderr


@pytest.mark.parametrize("length", [4, 100_000])
def test_arrays_in_a_group_may_share_memory(hvd, fw, length):
    same, viewed = (mx.nd.full(2 * length, hvd.rank() + 1) for _ in range(2))
    hvd.grouped_allreduce_([same, same], op=hvd.Sum)
    parts = [viewed[:length], viewed[length:], viewed[1:-1]]
    hvd.synchronize(hvd.grouped_allreduce_async_(parts, op=hvd.Sum))
    for result in [same, viewed, *hvd.grouped_allreduce([same, same])]:
        fw.check(result, np.full(2 * length, total(hvd)), 1e-6)


@pytest.mark.native
def test_an_op_keeps_an_array_that_is_dropped_while_a_peer_is_late(hvd, fw):
    if hvd.rank():
        hvd.barrier()
    result = hvd.allreduce(mx.nd.full(1 << 20, hvd.rank() + 1), name="late", op=hvd.Sum)
    hvd.allreduce_(mx.nd.ones(1 << 20), name="dropped")
    others = mx.nd.stack(*(mx.nd.full(1 << 20, -1) for _ in range(4)))
    others.wait_to_read()
    if not hvd.rank():
        hvd.barrier()
    fw.check(result, np.full(1 << 20, total(hvd)))
    mx.nd.waitall()
    fw.check(others, np.full((4, 1 << 20), -1))


def test_a_bad_argument_is_an_mxnet_error_and_a_value_error(hvd):
    rows = mx.nd.ones(hvd.size())
    for call in [
        lambda: hvd.alltoall(rows, mx.nd.array([2] * hvd.size(), dtype="int32")),
        lambda: hvd.alltoall_async(rows, [1] * (hvd.size() + 1)),
        lambda: hvd.broadcast(rows, hvd.size()),
        lambda: hvd.reducescatter(rows, op=hvd.Adasum),
    ]:
        with pytest.raises(mx.MXNetError) as caught:
            call()
        assert isinstance(caught.value, ValueError)


@pytest.mark.native
@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_an_exception_in_a_callback_fails_the_op(hvd, fw, error):
    failing = mock.patch("hvdbind.mxnet.adapter.MXNet.address", side_effect=error("no room"))
    with failing, pytest.raises(mx.MXNetError, match="no room"):
        hvd.allreduce(mx.nd.ones(1)).asnumpy()
    mx.nd.waitall()
    fw.check(hvd.allreduce(mx.nd.ones(1), op=hvd.Sum), [hvd.size()])


COLLECTIVES = {
    "allreduce": lambda hvd, x: hvd.allreduce(x, compression=hvd.Compression.fp16),
    "grouped": lambda hvd, x: hvd.grouped_allreduce([x * 2, x])[1],
    "allgather": lambda hvd, x: hvd.allgather(x),
    "async": lambda hvd, x: hvd.synchronize(hvd.broadcast_async(x, 0)),
    "scatter": lambda hvd, x: hvd.scatter(mx.nd.tile(x, hvd.size()), 0),
}


@pytest.mark.parametrize(
    "collective", [*list(COLLECTIVES)[:-1], pytest.param("scatter", marks=pytest.mark.native)]
)
def test_a_gradient_through_a_collective_is_an_error_and_one_beside_it_is_none(hvd, collective):
    def gradient(use):
        weight = weight_of(start=2, grad_req="add")
        with mx.autograd.record():
            result = COLLECTIVES[collective](hvd, weight.data())
            loss = weight.data() * use(result).mean()
        loss.backward()
        return weight.grad().asscalar()

    assert gradient(lambda result: result.detach()) == 2
    assert gradient(lambda result: mx.nd.array(result.asnumpy())) == 2
    with pytest.raises(mx.MXNetError, match=r"no gradient in MXNet.*detach\(\)"):
        gradient(lambda result: result)
    mx.nd.waitall()


def test_a_collective_of_what_needs_no_gradient_may_scale_a_loss(hvd):
    weight, labels = weight_of(), mx.nd.ones(hvd.rank() + 1)
    with mx.autograd.record():
        loss = weight.data() * hvd.allreduce((labels > 0).sum(), op=hvd.Sum)
    loss.backward()
    assert weight.grad().asscalar() == total(hvd)
    mx.nd.waitall()
