"""The C kernels, on values that a job's tests would not reach."""

import sys
from fractions import Fraction

import numpy as np
import pytest

from hvdbind import _native
from hvdbind.contract.ops import Average, Max, Min, Sum


def reduce(arrays, op, dtype=None, divisor=1):
    result = np.empty_like(arrays[0])
    how = dtype or result.dtype.name, op, 1.0, 1.0, divisor
    _native.fold(result.ctypes.data, [array.ctypes.data for array in arrays], result.nbytes, how)
    return result


def every_half(count):
    """With three more at the end, which fill no vector."""
    bits = np.arange(1 << 16, dtype=np.uint16)
    return [np.resize(np.random.default_rng(n).permutation(bits), 65539) for n in range(count)]


each_sum = pytest.mark.parametrize(("count", "divisor"), [(2, 1), (2, 2), (2, 3), (3, 1), (3, 3)])


@each_sum
@np.errstate(all="ignore")
def test_float16_is_summed_in_float32_and_rounded_once(count, divisor):
    inputs = [bits.view(np.float16) for bits in every_half(count)]
    expected = (sum(half.astype("f4") for half in inputs) / divisor).astype("f2")
    np.testing.assert_array_equal(reduce(inputs, Sum, divisor=divisor), expected)


@each_sum
@np.errstate(all="ignore")
def test_bfloat16_is_summed_in_float32_and_rounded_to_nearest_even(count, divisor):
    def widen(bits):
        return (bits.astype(np.uint32) << 16).view(np.float32)

    inputs = every_half(count)
    exact = (sum(map(widen, inputs)) / divisor).astype(np.float64)
    spacing = 2.0 ** np.maximum(np.frexp(exact)[1] - 8, -133)
    expected = (np.round(exact / spacing) * spacing).astype(np.float32)
    np.testing.assert_array_equal(widen(reduce(inputs, Sum, "bfloat16", divisor)), expected)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_integer_averages_are_exact_over_the_whole_range(dtype):
    limits = np.iinfo(dtype)
    inputs = np.random.default_rng(0).integers(limits.min, limits.max, (3, 300), dtype, True)
    inputs[:, :2] = limits.min, limits.max
    expected = [int(Fraction(sum(column), 3)) for column in inputs.T.tolist()]
    assert reduce(list(inputs), Average, divisor=3).tolist() == expected


@pytest.mark.parametrize("op", [Min, Max])
def test_nan_wins_from_either_side(op):
    assert np.isnan(reduce([np.array([np.nan, 1]), np.array([1, np.nan])], op)).all()


def test_returning_none_takes_a_reference():
    """The macros of Python 3.12 take none, which is fatal where that build runs on an older one."""
    before = sys.getrefcount(None)
    for _ in range(1000):
        reduce([np.ones(1), np.ones(1)], Sum)
    assert sys.getrefcount(None) > before - 500


def test_a_fingerprint_changes_with_any_bit_and_with_every_sign():
    def fingerprint(array):
        return _native.fingerprint(array.ctypes.data, array.nbytes)

    data = np.random.default_rng(0).integers(0, 256, 301, np.uint8)
    flips = np.packbits(np.eye(8 * data.size, dtype=bool), axis=1)
    assert len({fingerprint(data), *(fingerprint(data ^ flip) for flip in flips)}) == len(flips) + 1
    for length in [64, 1024, 4096]:
        ones = np.ones(length, np.float32)
        assert len({fingerprint(ones * factor) for factor in (1, -1, 2, 0.5, 0, 2**-16)}) == 6
