"""Events on their way to all ranks, and from them."""

from __future__ import annotations

import marshal
from collections import deque
from collections.abc import Iterator

from hvdbind.contract.transport import Transport
from hvdbind.engines.native.messages import Event, pack
from hvdbind.engines.native.operation import Operation


class Mailbox:
    def __init__(self, transport: Transport, rank: int) -> None:
        self.outbox: deque[Operation | Event] = deque()  # any thread may append
        self.obstacle: int | None = None  # the rank that keeps a posted message from going out
        self._transport = transport
        self._rank = rank
        self._sent: deque[list[Event] | None] = deque()  # yet to come back in their turn

    def send(self) -> None:
        if count := len(self.outbox):
            events: list[Event] = []
            room = self._transport.payload_bytes if count == 1 else 0  # several are better fused
            for _ in range(count):
                item = self.outbox.popleft()
                events.append(item.arrival(room) if isinstance(item, Operation) else item)
            self._sent.append(events)
            self._transport.post(pack(events))
        if count or self.obstacle is not None:
            self.obstacle = self._transport.flush()

    def expect_own(self) -> None:
        """For a message that went straight to the transport."""
        self._sent.append(None)

    def receive(self) -> Iterator[tuple[int, list[Event]]]:
        for sender, message in self._transport.read():
            known = self._sent.popleft() if sender == self._rank else None
            yield sender, known or marshal.loads(message)
