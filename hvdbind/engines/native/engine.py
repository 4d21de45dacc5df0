"""The Engine interface over a transport."""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Collection, Sequence
from functools import cache, partial
from typing import Any

from hvdbind import transports
from hvdbind.contract import settings
from hvdbind.contract.engine import Handle, Members, Request, Routine
from hvdbind.contract.launch import Launch
from hvdbind.contract.ops import BARRIER, Adasum
from hvdbind.engines.native.device import DeviceOperation
from hvdbind.engines.native.messages import CHANGE_SETS, JOIN, UNNAMED, Signature, mask_of
from hvdbind.engines.native.operation import Meeting, Operation, TensorOperation
from hvdbind.engines.native.progress import Progress
from hvdbind.engines.native.report import Stopwatch
from hvdbind.engines.native.routine import AllreduceRoutine
from hvdbind.engines.native.timeline import Timeline

_WITH_SCHEDULERS = ("tensorflow", "mxnet")


def feature(transport: str, query: str) -> Any:
    """A library counts as built where the job uses it."""
    return query.startswith(f"{transport}_")


class NativeEngine:
    def __init__(
        self,
        transport: str,
        launch: Launch,
        comm: Any,
        sets: Sequence[Any],
        frameworks: Collection[str],
    ) -> None:
        """`frameworks` is those imported, now or later."""

        def runs_by_itself() -> bool:
            return any(name in frameworks for name in _WITH_SCHEDULERS)

        limits = settings.stall_limits()
        connection = transports.connect(transport, launch, comm, sets)
        self.name, self.place = connection.transport.name, connection.place
        self._progress = Progress(
            connection.transport, self.place.rank, self.place.size, limits, runs_by_itself
        )
        self._payload_bytes = connection.transport.payload_bytes
        self._job = launch.job if launch.folder else None  # which outlasts an elastic job's resets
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
        self._submit(operation, blocking, request.framework.name)
        return operation

    def routine(self, request: Request) -> Routine | None:
        everyone = request.members.ranks == self._everyone
        if (
            self.name == "shm"
            and everyone
            and request.specs[0][2] == "cpu"
            and request.op != Adasum
        ):
            return AllreduceRoutine(request, self._payload_bytes, self._progress.attempt)
        return None

    def _submit(self, operation: Operation, blocking: bool, framework: str = "") -> None:
        self._progress.submit(operation, blocking)
        if recorder := self._progress.recorder:
            recorder.follow(operation, framework in _WITH_SCHEDULERS)

    def _cuda_operation(self, request: Request) -> Operation:
        if (nccl := self._nccl()) and (ticket := nccl.ticket(request.tensors)):
            return DeviceOperation(request, self._progress.drive, nccl, ticket)
        return TensorOperation(request, self._progress.drive)

    def refuse(self, members: Members, kind: str | None, name: str, reason: str) -> None:
        self._progress.announce(((mask_of(members.ranks), kind or UNNAMED, name), reason, (), None))

    def join(self, device: int) -> int:
        """`device` is where Horovod makes a joined rank's zeros. Here none are needed."""
        return self._meet((JOIN,))[-1][0]

    def initial_process_sets(self) -> list[Members]:
        known = list(self._sets.values())
        call = f"init with sets {[list(ranks) for ranks in known[1:]]}"
        _, drawn = self._meet((CHANGE_SETS, call), secrets.randbits(64))[0]
        self._job = self._job or str(drawn)
        if path := settings.timeline():
            self.start_timeline(path, False)
        if settings.wants_report():
            self._progress.record_with(stopwatch=Stopwatch())
        return [Members(known.index(ranks), ranks) for ranks in self._initial]

    def add_process_set(self, ranks: tuple[int, ...]) -> Members:
        self._meet((CHANGE_SETS, f"add {list(ranks)}"))
        free = next(number for number in itertools.count() if number not in self._sets)
        self._sets[free] = ranks
        return Members(free, ranks)

    def remove_process_set(self, members: Members) -> None:
        self._meet((CHANGE_SETS, f"remove {list(members.ranks)}"))
        del self._sets[members.id]

    def start_timeline(self, path: str, mark_cycles: bool) -> None:
        """There are no cycles to mark."""
        self.stop_timeline()
        self._progress.record_with(timeline=Timeline(path, str(self._job), self.place.rank))

    def stop_timeline(self) -> None:
        self._progress.record_with(timeline=None)

    def watch_hosts(self, state: Any) -> None:
        """hvdrun's news comes through the ledger."""

    def feature(self, query: str) -> Any:
        return feature(self.name, query)

    def close(self) -> int:
        predecessors = self._progress.close()
        self._nccl.cache_clear()
        return predecessors

    def _meet(self, signature: Signature, number: int = 0) -> list[tuple[int, int]]:
        """Waits for every rank to say the same. Returns them and their numbers as they came."""
        key = mask_of(self._everyone), signature[0], ""
        operation = Meeting(key, signature, self._progress.drive)
        operation.number = number
        self._submit(operation, blocking=True)
        return operation.wait()
