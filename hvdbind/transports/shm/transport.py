"""The Transport interface over the C extension's arena."""

from __future__ import annotations

from collections import deque

from hvdbind import _native
from hvdbind.contract.transport import RankLost, Reduction, Span, Turn


class SharedMemory:
    name = "shm"
    address = "127.0.0.1"
    payload_bytes = 4097

    def __init__(self, arena: _native.Arena) -> None:
        self._arena = arena
        self._unsent: deque[tuple[bytes, bool]] = deque()
        self._fragments: dict[int, list[bytes]] = {}
        self.position, self.is_gone = arena.position, arena.is_gone
        self.wait, self.doze, self.nudge = arena.wait, arena.doze, arena.nudge

    def post(self, message: bytes) -> None:
        start, limit = 0, _native.MAX_RECORD_BYTES
        while len(message) - start > limit:
            self._unsent.append((message[start : start + limit], False))
            start += limit
        self._unsent.append((message[start:], True))

    def flush(self) -> int | None:
        while self._unsent:
            obstacle = self._arena.append(*self._unsent[0])
            if obstacle is not None:
                return obstacle
            self._unsent.popleft()
        return None

    def read(self) -> list[tuple[int, bytes]]:
        messages = []
        for sender, body, last in self._arena.read():
            if not last:
                self._fragments.setdefault(sender, []).append(body)
            elif sender in self._fragments:
                messages.append((sender, b"".join([*self._fragments.pop(sender), body])))
            else:
                messages.append((sender, body))
        return messages

    def post_alike(self, header: bytes, span: Span, nbytes: int, how: Reduction) -> bool | None:
        if self._unsent or self._fragments:
            return None
        return self._arena.post_alike(header, span, nbytes, how)

    def allreduce(self, turn: Turn, spans: list[Span], how: Reduction) -> None:
        _check(self._arena.allreduce(turn, spans, how))

    def broadcast(self, turn: Turn, spans: list[Span], root_index: int) -> None:
        _check(self._arena.broadcast(turn, spans, root_index))

    def allgather(self, turn: Turn, source: int, target: int, sizes: list[int]) -> None:
        _check(self._arena.allgather(turn, source, target, sizes))

    def reducescatter(
        self, turn: Turn, source: int, target: int, sizes: list[int], how: Reduction
    ) -> None:
        _check(self._arena.reducescatter(turn, source, target, sizes, how))

    def alltoall(self, turn: Turn, source: int, target: int, sizes: list[int]) -> None:
        _check(self._arena.alltoall(turn, source, target, sizes))

    def close(self) -> None:
        self._arena.leave()


def _check(lost: int | None) -> None:
    if lost is not None:
        raise RankLost(lost)
