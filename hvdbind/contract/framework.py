"""The few tensor operations that a binding supplies, so that the rest can ignore its framework."""

from __future__ import annotations

from typing import Any, Protocol

Tensor = Any
Shape = tuple[int, ...]
Spec = tuple[str, Shape, str]
"""A tensor's dtype, shape and kind of device, as in ("float32", (2, 3), "cpu")."""


class Framework(Protocol):
    name: str

    def describe(self, tensor: Tensor, in_place: bool) -> Spec:
        """Raises TypeError or ValueError for anything that a collective cannot take."""

    def stage(self, tensor: Tensor) -> Tensor:
        """The values in contiguous host memory: the tensor itself if it qualifies."""

    def allocate(self, like: Tensor, shape: Shape) -> Tensor:
        """Uninitialised memory of the same kind as a staged tensor."""

    def address(self, staged: Tensor) -> int: ...

    def deliver(self, staged: Tensor, original: Tensor, in_place: bool) -> Tensor:
        """A staged result as the caller wants it: in `original`, or on its device."""

    def from_numpy(self, array: Any) -> Tensor: ...

    def to_numpy(self, tensor: Tensor) -> Any: ...
