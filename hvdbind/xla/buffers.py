"""XLA's memory as the engine needs it."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hvdbind import _native
from hvdbind.common import job
from hvdbind.contract.framework import Framework, Shape, Spec
from hvdbind.contract.ops import ITEM_BYTES

HUGE_PAGES_FROM_BYTES = 32 << 20  # from where the C library maps new memory for each allocation


class Buffer(NamedTuple):
    """Contiguous host memory. XLA's own is valid only until the handler returns."""

    dtype: str
    shape: Shape
    address: int
    owner: object = None  # keeps memory that is not XLA's

    @classmethod
    def of(cls, array: NDArray[Any]) -> Buffer:
        return cls(array.dtype.name, array.shape, array.ctypes.data, array)

    def view(self) -> NDArray[Any]:
        if not (nbytes := prod(self.shape) * np.dtype(self.dtype).itemsize):
            return np.empty(self.shape, self.dtype)
        return np.frombuffer(_native.view(self.address, nbytes), self.dtype).reshape(self.shape)


class Operand(NamedTuple):
    """A collective's input, and the memory that XLA has set aside for its result."""

    source: Buffer
    result: Buffer


class Operands(Framework):
    name = "xla"

    def describe(self, tensor: Operand, in_place: bool) -> Spec:
        return Spec(tensor.source.dtype, tensor.source.shape, "cpu")

    def allocate(self, like: Operand, shape: Shape) -> Operand:
        """XLA's buffer, or memory of our own in two cases.

        A result of the wrong shape must still arrive, or this rank would drop out of the job. And a
        network library may write after an op has failed, by when XLA has freed its buffer.
        """
        result, nbytes = like.result, prod(shape) * ITEM_BYTES[like.result.dtype]
        if shape != result.shape or not job.current().engine.in_shared_memory:
            memory = np.empty(nbytes, np.uint8)
            result = Buffer(result.dtype, shape, memory.ctypes.data, memory)
        elif nbytes >= HUGE_PAGES_FROM_BYTES:
            _native.prefer_huge_pages(result.address, nbytes)
        return Operand(result, result)

    def address(self, staged: Operand) -> int:
        return staged.source.address

    def deliver(self, staged: Operand, original: Operand, in_place: bool) -> Buffer:
        return staged.result

    def from_numpy(self, array: NDArray[Any]) -> Operand:
        return Operand(Buffer.of(array), Buffer.of(np.empty_like(array)))

    def to_numpy(self, tensor: Buffer) -> NDArray[Any]:
        return tensor.view().copy()


OPERANDS = Operands()
