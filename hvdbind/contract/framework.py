"""The few tensor operations that a binding supplies, so that the rest can ignore its framework."""

from __future__ import annotations

import json
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from hvdbind.contract.ops import ITEM_BYTES

Tensor = Any
Shape = tuple[int, ...]


class Spec(NamedTuple):
    dtype: str  # as NumPy names it
    shape: Shape
    device: str  # its kind, such as "cpu"

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ITEM_BYTES[self.dtype]

    def with_rows(self, rows: int) -> Spec:
        return Spec(self.dtype, (rows, *self.shape[1:]), self.device)

    def encode(self) -> str:
        """As the header with which a sender tells what it sends."""
        return json.dumps(self)

    @classmethod
    def decode(cls, header: str) -> Spec:
        return cls.of(json.loads(header))

    @classmethod
    def of(cls, fields: Sequence[Any]) -> Spec:
        dtype, shape, device = fields
        return cls(dtype, tuple(shape), device)


def summarize(specs: Sequence[Spec]) -> str:
    """An op's tensors in a few words, such as "float32[2, 3]"."""
    if len(specs) == 1:
        return f"{specs[0].dtype}{list(specs[0].shape)}"
    return f"{len(specs)} tensors" if specs else ""


class Extent(NamedTuple):
    """The addresses from a tensor's first byte to just past its last, gaps included."""

    start: int
    end: int


class Location(NamedTuple):
    """Where the core finds a tensor's values, so that it needs no Python to read or write them."""

    view: Tensor  # which keeps that memory, whatever the program does to the tensor
    address: int  # of the first element
    axes: list[tuple[int, int]] | None  # each length and stride in bytes, unless it is contiguous
    storage: tuple[int, int] | None  # where a storage that can move has its address and its size


class Framework:
    """An adapter for a framework whose own scheduler keeps apart the ops that share memory."""

    name = ""
    reader: Any = None  # a `_native.TorchReader`, which does the work of these methods faster
    allocates_once = False  # so that a result may not be allocated before its shape is known

    def describe(self, tensor: Tensor, in_place: bool) -> Spec:
        """Raises TypeError or ValueError for anything that a collective cannot take."""
        raise NotImplementedError

    def stage(self, tensor: Tensor) -> Tensor:
        """The values in contiguous host memory: the tensor itself if it qualifies."""
        return tensor

    def allocate(self, like: Tensor, shape: Shape) -> Tensor:
        """Uninitialised host memory for the result of a staged tensor."""
        raise NotImplementedError

    def empty(self, spec: Spec) -> Tensor:
        """Uninitialised memory, on the current device of that kind where the framework has any."""
        raise NotImplementedError

    def address(self, staged: Tensor) -> int:
        raise NotImplementedError

    def deliver(self, staged: Tensor, original: Tensor, in_place: bool) -> Tensor:
        """A staged result as the caller wants it: in `original`, or on its device."""
        return staged

    def from_numpy(self, array: Any) -> Tensor:
        return array

    def to_numpy(self, tensor: Tensor) -> Any:
        return tensor

    def copy_of(self, tensor: Tensor) -> Tensor:
        """In the form of an op's result, like the next."""
        return self.from_numpy(self.to_numpy(self.stage(tensor)).copy())

    def zeros_like(self, tensor: Tensor) -> Tensor:
        array = self.to_numpy(self.stage(tensor)).copy()
        array.fill(0)
        return self.from_numpy(array)


class UnscheduledFramework(Framework):
    """One that leaves it to the engine to keep such ops apart."""

    def extent(self, tensor: Tensor) -> Extent:
        """Raises ValueError for a tensor that reaches past its memory."""
        raise NotImplementedError

    def locate(self, tensor: Tensor) -> Location | None:
        """None if the values must be staged, as on a GPU. It raises as `extent` does."""
        raise NotImplementedError

    def can_use_cuda(self) -> bool:
        return False

    def is_using_cuda(self) -> bool:
        return False
