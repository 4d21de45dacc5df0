"""Eager tensors as the engines need them. Results are NumPy arrays until the caller collects them.

That keeps TensorFlow out of the engine's thread, and lets the collectives on objects work in TF1.
"""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from hvdbind.contract.framework import Shape, Spec, Tensor

ALIGNMENT = 64  # TensorFlow aborts the process on a buffer with less
COPY_UP_TO_BYTES = 1 << 14  # where a copy is quicker than DLPack

Array = NDArray[Any]


def check_is_tensor(tensor: Tensor) -> None:
    if not isinstance(tensor, (tf.Tensor, np.ndarray)):
        raise TypeError(
            f"Expected a dense tensor, not {type(tensor).__name__}. "
            "Convert it with tf.convert_to_tensor, or use the collectives for objects."
        )


class TensorFlow:
    name = "tensorflow"

    def describe(self, tensor: Tensor, in_place: bool) -> Spec:
        """The device is always the CPU: TensorFlow places tensors as it sees fit."""
        check_is_tensor(tensor)
        return tensor.dtype.name, tuple(tensor.shape), "cpu"

    def stage(self, tensor: Tensor) -> Array:
        return np.asarray(tensor)  # `numpy()` would copy

    def allocate(self, like: Array, shape: Shape) -> Array:
        nbytes = prod(shape) * like.itemsize
        memory = np.empty(nbytes + ALIGNMENT, np.uint8)
        return np.ndarray(shape, like.dtype, memory, -memory.ctypes.data % ALIGNMENT)

    def address(self, staged: Array) -> int:
        return staged.ctypes.data

    def deliver(self, staged: Array, original: Tensor, in_place: bool) -> Array:
        return staged

    def from_numpy(self, array: Array) -> Array:
        return array

    def to_numpy(self, tensor: Tensor) -> Array:
        return np.asarray(tensor)


def to_tensor(result: Tensor) -> Tensor:
    if isinstance(result, np.ndarray) and result.nbytes > COPY_UP_TO_BYTES:
        lendable = result.dtype.kind in "fiu" and result.ctypes.data % ALIGNMENT == 0
        if lendable and result.flags.writeable:
            return tf.experimental.dlpack.from_dlpack(result.__dlpack__())
    return tf.convert_to_tensor(result)


TENSORFLOW = TensorFlow()
