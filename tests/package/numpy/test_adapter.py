"""The kinds of array that NumPy has."""

import numpy as np
import pytest

from harness.inputs import total


def test_views_and_byte_orders(hvd):
    numbers = np.arange(24.0).reshape(4, 6)
    for dtype, view in [(">f8", np.s_[:]), ("f8", np.s_[1:, ::2]), ("f8", np.s_[::-1])]:
        base = (numbers * (hvd.rank() + 1)).astype(dtype)
        expected = base.copy()
        expected[view] = numbers[view] * total(hvd)
        np.testing.assert_array_equal(hvd.allreduce(base[view], op=hvd.Sum), expected[view])
        hvd.allreduce_(base[view], op=hvd.Sum)
        np.testing.assert_array_equal(base, expected)
    assert hvd.allreduce(numbers.T).flags.f_contiguous


def test_scalars(hvd):
    result = hvd.allreduce(np.float32(hvd.rank() + 1), op=hvd.Sum)
    assert (result.shape, result.dtype, result) == ((), np.float32, total(hvd))


def test_what_cannot_be_sent_or_written(hvd):
    with pytest.raises(ValueError, match="read-only"):
        hvd.allreduce_(np.broadcast_to(1.0, 3))
    with pytest.raises(TypeError, match="mask"):
        hvd.allreduce(np.ma.masked_equal([1, 2], 1))
    with pytest.raises(ValueError, match="do not take object"):
        hvd.broadcast(np.array([None]), 0)
