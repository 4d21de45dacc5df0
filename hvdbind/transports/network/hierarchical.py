"""Shared memory within each host, and the network only between hosts."""

from __future__ import annotations

from collections.abc import Sequence

from hvdbind.contract.ops import FLOATS, INTEGERS, Average, Sum
from hvdbind.contract.placement import places
from hvdbind.contract.transport import Mover, Reduction, Span, Turn
from hvdbind.transports.network.buffers import Fusion, Scratch, chunks, shares

CHUNK_BYTES = 8 << 20


class Hierarchical:
    def __init__(
        self, near: Mover, far: Mover, hosts: Sequence[str], rank: int, fusion_bytes: int
    ) -> None:
        self._near, self._far = near, far
        self._hosts, self._rank = hosts, rank
        self._seats = [place.local_rank for place in places(hosts)]
        self._fusion = Fusion(fusion_bytes)
        self._partial = Scratch()

    def _by_host(self, turn: Turn) -> dict[str, list[int]]:
        teams: dict[str, list[int]] = {}
        for rank in turn[0]:
            teams.setdefault(self._hosts[rank], []).append(rank)
        return teams

    def _at_home(self, turn: Turn, team: Sequence[int]) -> Turn:
        return tuple(self._seats[rank] for rank in team), turn[1], turn[2]

    def _route(self, turn: Turn) -> tuple[Mover, Turn]:
        if len(self._by_host(turn)) == 1:
            return self._near, self._at_home(turn, turn[0])
        return self._far, turn

    def allreduce(self, turn: Turn, spans: list[Span], how: Reduction) -> None:
        """Each host reduces into lanes, the holders of a lane reduce it across hosts, and each
        host gathers the lanes. There are as many as the smallest host has members."""
        teams = self._by_host(turn)
        stages = _in_two_stages(how, max(map(len, teams.values())))
        if len(teams) in (1, len(turn[0])) or not stages:
            mover, turn = self._route(turn)
            mover.allreduce(turn, spans, how)
            return
        team, lanes = teams[self._hosts[self._rank]], min(map(len, teams.values()))
        home, lane = self._at_home(turn, team), team.index(self._rank)
        holders = tuple(other[lane] for other in teams.values() if lane < lanes)
        for run in self._fusion.runs(spans):
            for source, target, nbytes in chunks(run, CHUNK_BYTES):
                sizes = shares(nbytes, lanes) + [0] * (len(team) - lanes)
                partial = self._partial.reserve(sizes[0])
                self._near.reducescatter(home, source, partial, sizes, stages[0])
                if sizes[lane]:
                    own = [(partial, partial, sizes[lane])]
                    self._far.allreduce((holders, *turn[1:]), own, stages[1])
                self._near.allgather(home, partial, target, sizes)

    def broadcast(self, turn: Turn, spans: list[Span], root_index: int) -> None:
        """To one member of each host, and from it to the rest."""
        teams, root = self._by_host(turn), turn[0][root_index]
        heads = tuple(root if root in team else team[0] for team in teams.values())
        if self._rank in heads and len(heads) > 1:
            self._far.broadcast((heads, *turn[1:]), spans, heads.index(root))
            spans = [(target, target, nbytes) for _, target, nbytes in spans]
        team = teams[self._hosts[self._rank]]
        if len(team) > 1 or len(heads) == 1:
            head = team.index(root) if root in team else 0
            self._near.broadcast(self._at_home(turn, team), spans, head)

    def allgather(self, turn: Turn, source: int, target: int, sizes: list[int]) -> None:
        mover, turn = self._route(turn)
        mover.allgather(turn, source, target, sizes)

    def reducescatter(
        self, turn: Turn, source: int, target: int, sizes: list[int], how: Reduction
    ) -> None:
        mover, turn = self._route(turn)
        mover.reducescatter(turn, source, target, sizes, how)

    def alltoall(self, turn: Turn, source: int, target: int, sizes: list[int]) -> None:
        mover, turn = self._route(turn)
        mover.alltoall(turn, source, target, sizes)


def _in_two_stages(how: Reduction, most_per_host: int) -> tuple[Reduction, Reduction] | None:
    """What to do within a host and between hosts, or None if a host's part might not fit."""
    dtype, op, prescale, postscale, divisor = how
    if (prescale, postscale, divisor) == (1, 1, 1) and (dtype in INTEGERS or dtype == "bool"):
        return how, how
    if op not in (Sum, Average) or dtype in INTEGERS or dtype == "bool":
        return None
    if FLOATS.get(dtype) != 2:
        return (dtype, Sum, prescale, 1.0, 1), (dtype, Sum, 1.0, postscale, divisor)
    headroom = 1 << (most_per_host - 1).bit_length()  # a power of two, so dividing by it is exact
    return (dtype, Sum, prescale, postscale, headroom), (dtype, Sum, 1.0, headroom, divisor)
