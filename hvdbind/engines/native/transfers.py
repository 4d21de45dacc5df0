"""Turns ops that are ready into transport calls, fusing those that can share one."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from hvdbind import _native
from hvdbind.contract.engine import Request
from hvdbind.contract.framework import Shape
from hvdbind.contract.ops import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BROADCAST,
    ITEM_BYTES,
    REDUCESCATTER,
    Adasum,
)
from hvdbind.contract.transport import Reduction, Span, Transport, Turn
from hvdbind.engines.native.adasum import adasum
from hvdbind.engines.native.device import DeviceOperation
from hvdbind.engines.native.matcher import Match
from hvdbind.engines.native.messages import ranks_in
from hvdbind.engines.native.operation import TensorOperation, reduction, scattered_rows

Batch = list[tuple[TensorOperation, Match]]


def reduce_payloads(operation: TensorOperation, match: Match) -> bool:
    """Computes the result from the arrivals alone, if every one of them brought its data."""
    payloads = []
    for rank in ranks_in(match.present):
        payload = match.arrivals[rank][3]
        if not isinstance(payload, bytes):
            return False
        payloads.append(payload)
    request = operation.request
    _native.reduce(operation.spans[0][1], payloads, reduction(request, request.specs[0][0]))
    return True


def transfer(transport: Transport, turn: Turn, rank: int, batch: Batch) -> None:
    """Moves the data of ops that have the same ranks present. Joined ranks take no part."""
    ranks = turn[0]
    reductions: dict[Reduction, list[Span]] = {}
    broadcasts: dict[int, list[Span]] = {}
    for operation, match in batch:
        request = operation.request
        if isinstance(operation, DeviceOperation):
            arrivals = [match.arrivals[member] for member in ranks]
            if operation.move_on_device(turn, ranks.index(rank), arrivals):
                continue
        if request.kind == ALLREDUCE:
            for (dtype, _, _), span in zip(request.specs, operation.spans):
                reductions.setdefault(reduction(request, dtype), []).append(span)
        elif request.kind == BROADCAST:
            broadcasts.setdefault(request.root, []).extend(operation.spans)
        else:
            rows = [match.arrivals[member][2] for member in ranks]
            _BY_ROWS[request.kind](transport, turn, ranks.index(rank), operation, rows)
    for how, spans in reductions.items():
        if how[1] == Adasum:
            adasum(transport, turn, spans, how)
        else:
            transport.allreduce(turn, spans, how)
    for root, spans in broadcasts.items():
        transport.broadcast(turn, spans, ranks.index(root))


Rows = list[tuple[int, ...]]  # what each member announced


def _each_tensor(request: Request) -> Iterator[tuple[int, Shape, int]]:
    """Each tensor's index, and the shape and bytes of one of its rows."""
    for index, (dtype, shape, _) in enumerate(request.specs):
        yield index, shape[1:], prod(shape[1:]) * ITEM_BYTES[dtype]


def _allgather(transport: Transport, turn: Turn, me: int, op: TensorOperation, rows: Rows) -> None:
    for index, row_shape, row_bytes in _each_tensor(op.request):
        counts = [announced[index] for announced in rows]
        source, target = op.place_result(index, (sum(counts), *row_shape))
        transport.allgather(turn, source, target, [count * row_bytes for count in counts])


def _alltoall(transport: Transport, turn: Turn, me: int, op: TensorOperation, rows: Rows) -> None:
    ((index, row_shape, row_bytes),) = _each_tensor(op.request)
    received = op.note_received(me, rows)
    source, target = op.place_result(index, (sum(received), *row_shape))
    transport.alltoall(turn, source, target, [n * row_bytes for splits in rows for n in splits])


def _reducescatter(
    transport: Transport, turn: Turn, me: int, op: TensorOperation, rows: Rows
) -> None:
    for index, row_shape, row_bytes in _each_tensor(op.request):
        dtype, shape, _ = op.request.specs[index]
        counts = scattered_rows(shape[0], len(rows))
        source, target = op.place_result(index, (counts[me], *row_shape))
        sizes = [count * row_bytes for count in counts]
        transport.reducescatter(turn, source, target, sizes, reduction(op.request, dtype))


_BY_ROWS = {ALLGATHER: _allgather, ALLTOALL: _alltoall, REDUCESCATTER: _reducescatter}
