"""The Engine interface over a transport."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from hvdbind import transports
from hvdbind.contract import settings
from hvdbind.contract.engine import Handle, Members, Request
from hvdbind.contract.launch import Launch
from hvdbind.contract.ops import BARRIER
from hvdbind.engines.native.device import DeviceOperation
from hvdbind.engines.native.messages import CHANGE_SETS, JOIN, UNNAMED, Signature, mask_of
from hvdbind.engines.native.operation import Operation, TensorOperation
from hvdbind.engines.native.progress import Progress


def feature(transport: str, query: str) -> Any:
    """A library counts as built where the job uses it."""
    return query.startswith(f"{transport}_")


class NativeEngine:
    def __init__(self, transport: str, launch: Launch, comm: Any, sets: Sequence[Any]) -> None:
        limits = settings.stall_limits()
        connection = transports.connect(transport, launch, comm, sets)
        self.name, self.place = connection.transport.name, connection.place
        self._progress = Progress(connection.transport, self.place.rank, self.place.size, limits)
        self._nccl = cache(partial(transports.nccl_beside, connection, launch))
        self._everyone = tuple(range(self.place.size))
        self._sets = dict(enumerate([self._everyone, *connection.all_sets]))
        self._initial = [self._everyone, *connection.own_sets]

    def submit(self, request: Request, blocking: bool) -> Handle:
        if request.kind == BARRIER:
            key = mask_of(request.members.ranks), UNNAMED, request.name
            operation = Operation(key, (BARRIER,), self._progress.drive)
        elif request.specs[0][2] == "cuda" and request.framework.name == "torch":
            operation = self._cuda_operation(request)
        else:
            operation = TensorOperation(request, self._progress.drive)
        self._progress.submit(operation, blocking)
        return operation

    def _cuda_operation(self, request: Request) -> Operation:
        if (nccl := self._nccl()) and (ticket := nccl.ticket(request.tensors)):
            return DeviceOperation(request, self._progress.drive, nccl, ticket)
        return TensorOperation(request, self._progress.drive)

    def refuse(self, members: Members, kind: str | None, name: str, reason: str) -> None:
        self._progress.announce(((mask_of(members.ranks), kind or UNNAMED, name), reason, (), None))

    def join(self, device: int) -> int:
        """`device` is where Horovod makes a joined rank's zeros. Here none are needed."""
        return self._meet((JOIN,))[-1]

    def initial_process_sets(self) -> list[Members]:
        known = list(self._sets.values())
        self._meet((CHANGE_SETS, f"init with sets {[list(ranks) for ranks in known[1:]]}"))
        return [Members(known.index(ranks), ranks) for ranks in self._initial]

    def add_process_set(self, ranks: tuple[int, ...]) -> Members:
        self._meet((CHANGE_SETS, f"add {list(ranks)}"))
        free = next(number for number in itertools.count() if number not in self._sets)
        self._sets[free] = ranks
        return Members(free, ranks)

    def remove_process_set(self, members: Members) -> None:
        self._meet((CHANGE_SETS, f"remove {list(members.ranks)}"))
        del self._sets[members.id]

    def feature(self, query: str) -> Any:
        return feature(self.name, query)

    def close(self) -> int:
        predecessors = self._progress.close()
        self._nccl.cache_clear()
        return predecessors

    def _meet(self, signature: Signature) -> list[int]:
        """Waits for every rank to say the same. Returns them in the order they came."""
        key = mask_of(self._everyone), signature[0], ""
        operation = Operation(key, signature, self._progress.drive)
        self._progress.submit(operation, blocking=True)
        return operation.wait()
