"""This rank's side of one op: its memory, and in the end its outcome."""

from __future__ import annotations

from itertools import repeat
from math import prod
from typing import Callable

import numpy as np

from hvdbind import _native
from hvdbind.contract.engine import Request
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.framework import Shape, Spec, Tensor
from hvdbind.contract.ops import (
    ALLGATHER,
    ALLREDUCE,
    ALLTOALL,
    BROADCAST,
    ITEM_BYTES,
    Adasum,
    Average,
)
from hvdbind.contract.transport import Reduction, Span
from hvdbind.engines.native.messages import ANY_ROWS, UNNAMED, Arrival, Key, Signature, mask_of


class Operation:
    """An op that moves no tensors, such as a barrier."""

    __slots__ = ("_callbacks", "_drive", "done", "error", "key", "results", "signature")

    def __init__(self, key: Key, signature: Signature, drive: Callable[[Operation], None]) -> None:
        self.key = key
        self.signature = signature
        self.done = False
        self.error: str | None = None
        self.results: list[Tensor] = []
        self._drive = drive
        self._callbacks: list[Callable[[], None]] = []

    def arrival(self, room: int) -> Arrival:
        """An allreduce below `room` bytes travels with it, and so costs one synchronisation."""
        return self.key, self.signature, (), None

    def hear(self, arrivals: dict[int, Arrival]) -> None:
        """Takes everyone's, in order of arrival, if the op moves no data."""

    def finish(self, error: str | None) -> None:
        self.error = error
        self.done = True
        if self._callbacks:
            self._notify()

    def when_done(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)
        if self.done:
            self._notify()

    def _notify(self) -> None:
        """Two threads may get here at once, and `pop` gives each callback to one of them."""
        while True:
            try:
                callback = self._callbacks.pop()
            except IndexError:
                return
            callback()

    def poll(self) -> bool:
        return self.done

    def wait(self) -> list[Tensor]:
        if not self.done:
            self._drive(self)
        if self.error:
            raise HorovodInternalError(self.error)
        return self.results


class Meeting(Operation):
    """Every rank says the same, and adds a number. Its results are (rank, number) pairs."""

    __slots__ = ("number",)
    number: int

    def arrival(self, room: int) -> Arrival:
        return self.key, self.signature, (self.number,), None

    def hear(self, arrivals: dict[int, Arrival]) -> None:
        self.results = [(rank, *arrival[2]) for rank, arrival in arrivals.items()]


class TensorOperation(Operation):
    __slots__ = ("request", "rows", "sources", "spans", "targets")

    def __init__(self, request: Request, drive: Callable[[Operation], None]) -> None:
        self.request = request
        self.targets: list[Tensor] = []
        self.spans: list[Span] = []
        self.rows = request.splits
        if request.kind == ALLGATHER:
            self.rows = tuple(shape[0] for _, shape, _ in request.specs)
        key, signature = describe(request)
        Operation.__init__(self, key, signature, drive)
        self.stage()

    def stage(self) -> None:
        request = self.request
        self.sources = list(map(request.framework.stage, request.tensors))
        if request.kind in (ALLREDUCE, BROADCAST):
            for index, spec in enumerate(request.specs):
                source, target = self.place_result(index, spec[1])
                self.spans.append((source, target, size_in_bytes(spec)))

    def place_result(self, index: int, shape: Shape) -> tuple[int, int]:
        """Finds memory for the next result. Returns the addresses of source and target."""
        framework, source = self.request.framework, self.sources[index]
        address = framework.address(source)
        if self.request.in_place:
            self.targets.append(source)
            return address, address
        target = framework.allocate(source, shape)
        self.targets.append(target)
        return address, framework.address(target)

    def arrival(self, room: int) -> Arrival:
        payload = None
        if len(self.spans) == 1:
            source, _, nbytes = self.spans[0]
            request = self.request
            if nbytes < room and request.kind == ALLREDUCE and request.op != Adasum:
                payload = _native.snapshot(source, nbytes)
        return self.key, self.signature, self.rows, payload

    def note_received(self, me: int, splits: list[tuple[int, ...]]) -> list[int]:
        """The rows that each member of an alltoall sends here, which are its second result."""
        received = [sent[me] for sent in splits]
        dtype = np.int32 if max(received) <= np.iinfo(np.int32).max else np.int64
        self.results.append(self.request.framework.from_numpy(np.array(received, dtype)))
        return received

    def deliver(self) -> None:
        request = self.request
        deliver, in_place = request.framework.deliver, request.in_place
        self.results[:0] = map(deliver, self.targets, request.tensors, repeat(in_place))

    def finish(self, error: str | None) -> None:
        if not error:
            self.deliver()
        Operation.finish(self, error)


def describe(request: Request) -> tuple[Key, Signature]:
    kind, specs = request.kind, request.specs
    if kind in (ALLGATHER, ALLTOALL):
        specs = tuple((dtype, (ANY_ROWS, *shape[1:]), on) for dtype, shape, on in specs)
    key = mask_of(request.members.ranks), kind if request.named else UNNAMED, request.name
    return key, (kind, request.op, request.prescale, request.postscale, request.root, specs)


def size_in_bytes(spec: Spec) -> int:
    return prod(spec[1]) * ITEM_BYTES[spec[0]]


def reduction(request: Request, dtype: str) -> Reduction:
    divisor = len(request.members.ranks) if request.op == Average else 1
    return dtype, request.op, request.prescale, request.postscale, divisor


def scattered_rows(rows: int, members: int) -> list[int]:
    each, extra = divmod(rows, members)
    return [each + (member < extra) for member in range(members)]
