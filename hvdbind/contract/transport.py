"""The lower seam: a transport orders messages and moves bytes, and knows nothing else."""

from __future__ import annotations

from typing import Callable, Protocol

Span = tuple[int, int, int]
"""Source address, target address and length in bytes. The two may be the same memory."""

Reduction = tuple[str, int, float, float, int]
"""dtype, reduce op, prescale, postscale and divisor."""

Turn = tuple[tuple[int, ...], int, Callable[[int], None]]
"""The ranks that take part, a serial and a callback.

All ranks take their turns in order of serial, and may make several calls in one. The callback
hears now and then which rank is keeping the call waiting, and may raise to abandon it.
"""


class RankLost(Exception):
    """A rank went away during a turn. In shared memory, turns without it still work."""

    def __init__(self, rank: int) -> None:
        super().__init__(rank)
        self.rank = rank


class Mover(Protocol):
    """The collectives, on host memory."""

    def allreduce(self, turn: Turn, spans: list[Span], how: Reduction) -> None: ...

    def broadcast(self, turn: Turn, spans: list[Span], root_index: int) -> None: ...

    def allgather(self, turn: Turn, source: int, target: int, sizes: list[int]) -> None:
        """`sizes` has the bytes of each rank's share."""

    def reducescatter(
        self, turn: Turn, source: int, target: int, sizes: list[int], how: Reduction
    ) -> None: ...

    def alltoall(self, turn: Turn, source: int, target: int, sizes: list[int]) -> None:
        """`sizes` is a row-major matrix of bytes, with a row for each sender."""


class Transport(Mover, Protocol):
    """One thread at a time may use it, except for `wait`, `doze` and `nudge`."""

    name: str
    address: str  # where the other ranks can reach this host
    payload_bytes: int  # an allreduce below this size is best sent with its arrival

    def post(self, message: bytes) -> None:
        """Queues a message for every rank, this one included."""

    def flush(self) -> int | None:
        """Sends what is queued without blocking. Returns the rank in the way, if any."""

    def read(self) -> list[tuple[int, bytes]]:
        """New messages with their senders, in one order that is the same on all ranks."""

    def post_alike(self, header: bytes, span: Span, nbytes: int, how: Reduction, /) -> bool | None:
        """A shortcut past `post` and `read`, which a transport may decline by returning None.

        It sends `header` and the span's first `nbytes`. If the next messages are one from each
        rank with that header, it consumes them, reduces those bytes and returns True.
        """

    def position(self) -> int:
        """How far `read` has come."""

    def wait(self, position: int, timeout: float, background: bool, /) -> None:
        """Sleeps until there is news past `position` or, in the background, a nudge."""

    def doze(self, timeout: float, /) -> None:
        """Sleeps until a nudge."""

    def nudge(self) -> None: ...

    def is_gone(self, rank: int, /) -> bool: ...

    def close(self) -> None: ...
