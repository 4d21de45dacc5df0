"""NumPy arrays as the engines need them."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hvdbind import _native
from hvdbind.contract.framework import Extent, Location, Shape, Spec, UnscheduledFramework

Array = NDArray[Any]


@cache
def _dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name


class NumPy(UnscheduledFramework):
    name = "numpy"

    def describe(self, tensor: Array, in_place: bool) -> Spec:
        if not isinstance(tensor, (np.ndarray, np.generic)):
            raise TypeError(
                f"Expected a NumPy array, not {type(tensor).__name__}. "
                "Convert it with np.asarray, or use the collectives for objects."
            )
        if type(tensor) is not np.ndarray and hasattr(tensor, "mask"):
            raise TypeError("A collective would lose a masked array's mask. Pass filled() instead.")
        if in_place and not (isinstance(tensor, np.ndarray) and tensor.flags.writeable):
            raise ValueError("Cannot write in place into a read-only array or a scalar. copy() it.")
        return Spec(_dtype_name(tensor.dtype), tensor.shape, "cpu")

    def stage(self, tensor: Array) -> Array:
        flags, dtype = tensor.flags, tensor.dtype
        if type(tensor) is np.ndarray and flags.c_contiguous and flags.aligned and dtype.isnative:
            return tensor
        return np.require(tensor, dtype.newbyteorder("="), ["C", "A", "E"])

    def allocate(self, like: Array, shape: Shape) -> Array:
        return np.empty(shape, like.dtype)

    def empty(self, spec: Spec) -> Array:
        return np.empty(spec.shape, spec.dtype)

    def address(self, staged: Array) -> int:
        return _native.array_address(staged)

    def locate(self, tensor: Array) -> Location | None:
        if not tensor.dtype.isnative:
            return None
        view = tensor if isinstance(tensor, np.ndarray) else np.asarray(tensor)
        is_plain = view.flags.c_contiguous and view.flags.aligned
        axes = None if is_plain else list(zip(view.shape, view.strides))
        return Location(view, _native.array_address(view), axes, None)

    def extent(self, tensor: Array) -> Extent:
        if not (isinstance(tensor, np.ndarray) and tensor.size):
            return Extent(0, 0)
        first = tensor.ctypes.data
        if tensor.flags.c_contiguous:
            return Extent(first, first + tensor.nbytes)
        reaches = [(size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides)]
        start = first + sum(reach for reach in reaches if reach < 0)
        return Extent(start, start + sum(map(abs, reaches)) + tensor.itemsize)

    def deliver(self, staged: Array, original: Array, in_place: bool) -> Array:
        if not in_place:
            keeps_order = original.flags.f_contiguous and not original.flags.c_contiguous
            return np.asfortranarray(staged) if keeps_order else staged
        if staged is not original:
            original[...] = staged
        return original


NUMPY = NumPy()
