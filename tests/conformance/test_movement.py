"""The collectives that move data without changing it."""

import threading

import numpy as np
import pytest

from harness.inputs import dtypes, whole_numbers


def test_broadcast_from_every_root_in_every_form(hvd, fw):
    for root in range(hvd.size()):
        for shape in [(0,), (3, 2), (200_003,)]:
            own, expected = whole_numbers(hvd.rank(), shape), whole_numbers(root, shape)
            tensor, first, second = fw.tensor(own), fw.variable(own), fw.variable(own)
            fw.check(hvd.broadcast(tensor, root), expected)
            fw.check(hvd.synchronize(hvd.broadcast_async(tensor, root)), expected)
            fw.check(tensor, own)
            hvd.broadcast_(first, root)
            hvd.synchronize(hvd.broadcast_async_(second, root))
            fw.check(first, expected)
            fw.check(second, expected)


def test_every_dtype_can_be_moved(hvd, fw):
    rank, size = hvd.rank(), hvd.size()
    for dtype in dtypes(hvd, fw):
        inputs = [whole_numbers(sender, (size, 3), dtype) for sender in range(size)]
        tensor = fw.tensor(inputs[rank], dtype)
        results = [hvd.broadcast(tensor, size - 1), hvd.allgather(tensor), hvd.alltoall(tensor)]
        expected = [inputs[-1], np.concatenate(inputs), [values[rank] for values in inputs]]
        for result, values in zip(results, expected):
            assert fw.dtype(result) == dtype
            fw.check(result, values)


def test_allgather_takes_different_first_dimensions(hvd, fw):
    ranks = range(hvd.size())
    inputs = [[whole_numbers(r, (rows * r, 3)) for r in ranks] for rows in (1, 30_001)]
    tensors = [fw.tensor(values[hvd.rank()]) for values in inputs]
    for results in [
        [hvd.allgather(tensor) for tensor in tensors],
        [hvd.synchronize(hvd.allgather_async(tensor)) for tensor in tensors],
        hvd.grouped_allgather(tensors),
        hvd.synchronize(hvd.grouped_allgather_async(tensors)),
    ]:
        assert len(results) == len(inputs)
        for result, values in zip(results, inputs):
            fw.check(result, np.concatenate(values))


@pytest.mark.parametrize("most", [3, 40_000])
def test_alltoall_with_uneven_splits(hvd, fw, most):
    rank, size = hvd.rank(), hvd.size()
    splits = np.random.default_rng(most).integers(0, most, (size, size))
    inputs = [whole_numbers(sender, (row.sum(), 2)) for sender, row in enumerate(splits)]
    parts = [np.split(values, row.cumsum())[rank] for values, row in zip(inputs, splits)]
    tensor = fw.tensor(inputs[rank])
    for output, received in [
        hvd.alltoall(tensor, splits=splits[rank].tolist()),
        hvd.alltoall(tensor, splits=fw.tensor(splits[rank], "int32")),
        hvd.synchronize(hvd.alltoall_async(tensor, splits=splits[rank].tolist())),
    ]:
        fw.check(output, np.concatenate(parts))
        fw.check(received, splits[:, rank])


def test_objects(hvd):
    own = {"rank": hvd.rank(), "text": "é" * 1000 * hvd.rank()}
    expected = [{"rank": rank, "text": "é" * 1000 * rank} for rank in range(hvd.size())]
    assert hvd.allgather_object(own) == expected
    assert hvd.broadcast_object(own, root_rank=hvd.size() - 1, name="named") == expected[-1]
    assert hvd.broadcast_object(None if hvd.rank() else lambda x: x + 1)(1) == 2


@pytest.mark.min_ranks(2)
def test_an_object_that_cannot_be_pickled_fails_on_every_rank(hvd):
    for collective in [hvd.broadcast_object, hvd.allgather_object]:
        error = hvd.HorovodInternalError if hvd.rank() else TypeError
        with pytest.raises(error, match="pickle"):
            collective(1 if hvd.rank() else threading.Lock())
