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

    data = np.random.default_rng(0).integers(0, 256, 601, np.uint8)
    flips = np.packbits(np.eye(8 * data.size, dtype=bool), axis=1)
    assert fingerprint(data) not in {fingerprint(data ^ flip) for flip in flips}
    for length in [64, 1024, 4096]:
        ones = np.ones(length, np.float32)
        assert len({fingerprint(ones * factor) for factor in (1, -1, 2, 0.5, 0, 2**-16)}) == 6


def bucket_of(*arrays, dtype=None):
    return _native.Bucket([(dtype or a.dtype.name, a.ctypes.data, a.nbytes) for a in arrays])


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
@pytest.mark.parametrize("factor", [1.0, 1 / 3])
def test_a_bucket_is_copied_scaled_and_checksummed_and_comes_back(dtype, factor):
    random = np.random.default_rng(0)
    lengths = [0, 1, 63, 64, 300_001]  # the last makes a pass without the GIL
    arrays = [random.normal(size=n).astype(dtype) for n in lengths]
    copies = [np.full(array.size + 1, 7, dtype) for array in arrays]
    addresses = [copy.ctypes.data for copy in copies]
    found = bucket_of(*arrays).pack(addresses, factor)
    assert found.checksums == [_native.fingerprint(a.ctypes.data, a.nbytes) for a in arrays]
    assert found.checksums == bucket_of(*arrays).inspect().checksums
    expected = [array * array.real.dtype.type(factor) for array in arrays]
    for copy, values in zip(copies, expected):
        np.testing.assert_array_equal(copy, [*values, 7])
    expected[1] = arrays[1].copy()
    bucket_of(*arrays).unpack([0 if index == 1 else at for index, at in enumerate(addresses)])
    for array, values in zip(arrays, expected):
        np.testing.assert_array_equal(array, values)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_bucket_tells_every_half_that_is_not_finite(dtype):
    bits = np.arange(1 << 16, dtype=np.uint16)
    as_floats = bits.view("f2") if dtype == "float16" else (bits.astype("u4") << 16).view("f4")
    for side in (0, 1):
        pairs = np.zeros((bits.size, 2), np.uint16)
        pairs[:, side] = bits
        found = bucket_of(*pairs, dtype=dtype).inspect()
        assert found.not_finite == np.flatnonzero(~np.isfinite(as_floats)).tolist()


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_bucket_finds_a_value_that_is_not_finite_in_any_place(dtype, bad):
    limits = np.finfo(dtype)
    rows = np.full((135, 134), -limits.max, limits.dtype)  # a double's low word looks like a NaN
    np.fill_diagonal(rows, bad)
    assert bucket_of(*rows.view(dtype)).inspect().not_finite == list(range(134))


def test_what_a_bucket_refuses():
    half = np.ones(2, np.float16)
    with pytest.raises(ValueError, match="can be scaled"):
        bucket_of(half).pack([half.ctypes.data], 0.5)
    with pytest.raises(ValueError, match="needs an address"):
        bucket_of(half).unpack([])
