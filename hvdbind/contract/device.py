"""The seam for tensors that a transport can move where they are, on a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from hvdbind.contract.framework import Tensor
from hvdbind.contract.transport import Reduction, Turn


class DeviceMover(Protocol):
    """The collectives among one team of cards. Each queues its work and returns new tensors."""

    def allreduce(self, tensors: Sequence[Tensor], how: Reduction) -> list[Tensor]: ...

    def broadcast(self, tensor: Tensor, root_index: int) -> Tensor: ...

    def allgather(self, tensor: Tensor, rows: Sequence[int]) -> Tensor: ...

    def reducescatter(self, tensor: Tensor, rows: Sequence[int], how: Reduction) -> Tensor: ...

    def alltoall(self, tensor: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor: ...


class Ticket(Protocol):
    """Orders one op's work against its caller's stream, and never makes the host wait."""

    card: str  # equal for ranks that share a GPU

    def stream(self) -> AbstractContextManager[None]:
        """Work inside it follows what the caller had queued when it submitted the op."""

    def hand_back(self, results: Sequence[Tensor]) -> None:
        """Makes the current stream follow that work."""


class DeviceTransport(Protocol):
    def ticket(self, tensors: Sequence[Tensor]) -> Ticket | None:
        """None for tensors that have to go through host memory."""

    def can_reduce(self, how: Reduction) -> bool: ...

    def team(self, turn: Turn, cards: tuple[str, ...]) -> DeviceMover: ...
