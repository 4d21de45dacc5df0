"""For frameworks whose tensors are immutable: results are NumPy arrays until they are collected.

That keeps the framework out of the engine's thread.
"""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hvdbind import _native
from hvdbind.common import job
from hvdbind.contract.framework import Framework, Shape, Spec, Tensor

ALIGNMENT = 64  # with less, TensorFlow aborts the process and JAX makes a copy

Array = NDArray[Any]


class HostArrays(Framework):
    def stage(self, tensor: Tensor) -> Array:
        return np.asarray(tensor, order="C")  # which shares a CPU tensor's memory

    def allocate(self, like: Array, shape: Shape) -> Array:
        return aligned_empty(shape, like.dtype)

    def empty(self, spec: Spec) -> Array:
        return aligned_empty(spec.shape, np.dtype(spec.dtype))

    def address(self, staged: Array) -> int:
        return _native.array_address(staged)

    def to_numpy(self, tensor: Tensor) -> Array:
        return np.asarray(tensor)


class _OwnArrays(HostArrays):
    name = "hvdbind"

    def describe(self, tensor: Array, in_place: bool) -> Spec:
        return Spec(tensor.dtype.name, tensor.shape, "cpu")


_OWN_ARRAYS = _OwnArrays()
horovod_adapters: list[Framework] = []  # of the bindings that are imported, and that Horovod has


def own_adapter() -> Framework:
    """For ops that no binding makes. Horovod's engine takes only its one framework's tensors."""
    return horovod_adapters[0] if job.current().engine.name == "horovod" else _OWN_ARRAYS


def aligned_empty(shape: Shape, dtype: np.dtype[Any]) -> Array:
    memory = np.empty(prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -_native.array_address(memory) % ALIGNMENT)
