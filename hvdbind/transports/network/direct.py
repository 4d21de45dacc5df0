"""The collectives as direct exchanges between the members.

The library moves the bytes and our kernels do the arithmetic. So every dtype and op gives the same
bits as in shared memory, and any subset of ranks can take a turn with no group to set up.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from hvdbind import _native
from hvdbind.contract.transport import Reduction, Span, Turn
from hvdbind.transports.network.buffers import Fusion, Scratch, chunks, copy, shares
from hvdbind.transports.network.wire import Part, Wire

ROUND_BYTES = 4 << 20  # what a rank takes in at once: it stays in cache, and shows progress
SMALL_BYTES = (
    64 << 10
)  # up to here, in all, one round fewer is worth sending everything to everyone
PATIENCE_SECONDS = 0.05


class Direct:
    def __init__(self, wire: Wire, rank: int, fusion_bytes: int) -> None:
        self.exchanges = 0
        self._wire = wire
        self._rank = rank
        self._fusion = Fusion(fusion_bytes)
        self._inbox = Scratch()

    def allreduce(self, turn: Turn, spans: list[Span], how: Reduction) -> None:
        members, me = len(turn[0]), turn[0].index(self._rank)
        for run in self._fusion.runs(spans):
            for source, target, nbytes in chunks(run, ROUND_BYTES):
                if members <= 2 or nbytes * members <= SMALL_BYTES:
                    self._fold(turn, [source] * members, [nbytes] * members, target, how)
                else:
                    sizes = shares(nbytes, members)
                    own = target + sum(sizes[:me])
                    self._fold(turn, _starts(source, sizes), sizes, own, how)
                    self.allgather(turn, own, target, sizes)

    def reducescatter(
        self, turn: Turn, source: int, target: int, sizes: list[int], how: Reduction
    ) -> None:
        lane, starts = _lane_bytes(turn), _starts(source, sizes)
        for done in range(0, max(sizes), lane):
            left = [max(0, min(lane, size - done)) for size in sizes]
            self._fold(turn, [start + done for start in starts], left, target + done, how)

    def _fold(
        self, turn: Turn, sources: list[int], sizes: list[int], target: int, how: Reduction
    ) -> None:
        """Sends each member its part, and reduces the parts that are sent to us."""
        ranks = turn[0]
        me = ranks.index(self._rank)
        incoming = [sizes[me]] * len(ranks)
        inputs = _starts(self._inbox.reserve(sum(incoming)), incoming)
        self._exchange(
            turn, self._parts(ranks, sources, sizes), self._parts(ranks, inputs, incoming)
        )
        inputs[me] = sources[me]
        _native.fold(target, inputs, sizes[me], how)

    def broadcast(self, turn: Turn, spans: list[Span], root_index: int) -> None:
        """The root deals a large message out, and the others pass their shares on."""
        ranks, root = turn[0], turn[0][root_index]
        others = tuple(rank for rank in ranks if rank != root)
        for run in self._fusion.runs(spans):
            for source, target, nbytes in chunks(run, ROUND_BYTES):
                whole = len(others) < 2 or nbytes * len(others) <= SMALL_BYTES
                sizes = [nbytes] * len(others) if whole else shares(nbytes, len(others))
                offsets = [0] * len(others) if whole else _starts(0, sizes)
                if self._rank == root:
                    self._exchange(
                        turn, self._parts(others, [source + o for o in offsets], sizes), []
                    )
                    copy(target, source, nbytes)
                    continue
                me = others.index(self._rank)
                own = target + offsets[me]
                self._exchange(turn, [], self._parts([root], [own], [sizes[me]]))
                if not whole:
                    self.allgather((others, *turn[1:]), own, target, sizes)

    def allgather(self, turn: Turn, source: int, target: int, sizes: list[int]) -> None:
        members, own = len(sizes), sizes[turn[0].index(self._rank)]
        self._swap(turn, [source] * members, [own] * members, target, sizes)

    def alltoall(self, turn: Turn, source: int, target: int, sizes: list[int]) -> None:
        members, me = len(turn[0]), turn[0].index(self._rank)
        outgoing = sizes[me * members :][:members]
        self._swap(turn, _starts(source, outgoing), outgoing, target, sizes[me::members])

    def _swap(
        self, turn: Turn, sources: list[int], outgoing: list[int], target: int, incoming: list[int]
    ) -> None:
        ranks, targets, lane = turn[0], _starts(target, incoming), _lane_bytes(turn)
        sends, receives = (
            self._parts(ranks, sources, outgoing),
            self._parts(ranks, targets, incoming),
        )
        for done in range(0, max(*outgoing, *incoming), lane):
            self._exchange(turn, _clip(sends, done, lane), _clip(receives, done, lane))
        me = ranks.index(self._rank)
        copy(targets[me], sources[me], incoming[me])

    def _parts(self, ranks: Sequence[int], addresses: list[int], sizes: list[int]) -> list[Part]:
        """Starting after our own rank, so that the members do not all begin with the same peer."""
        parts = [p for p in zip(ranks, addresses, sizes) if p[2] and p[0] != self._rank]
        return sorted(parts, key=lambda part: part[0] < self._rank)

    def _exchange(self, turn: Turn, sends: list[Part], receives: list[Part]) -> None:
        if sends or receives:
            self._wire.start(sends, receives)
            while not self._wire.finish(PATIENCE_SECONDS):
                turn[2]((receives or sends)[0][0])
            self.exchanges += 1


def _starts(address: int, sizes: list[int]) -> list[int]:
    return list(accumulate(sizes[:-1], initial=address))


def _lane_bytes(turn: Turn) -> int:
    return shares(ROUND_BYTES, max(1, len(turn[0]) - 1))[0]


def _clip(parts: list[Part], done: int, limit: int) -> list[Part]:
    return [(peer, at + done, min(limit, size - done)) for peer, at, size in parts if size > done]
