"""The Engine interface over control and a transport."""

from __future__ import annotations

import itertools
import secrets
import threading
from collections.abc import Collection, Sequence
from typing import Any, Callable

from hvdbind.bootstrap import settings
from hvdbind.bootstrap.host import has_gloo
from hvdbind.bootstrap.launch import Launch
from hvdbind.bootstrap.mpi import has_mpi
from hvdbind.contract.engine import Members, Submission
from hvdbind.contract.messages import CHANGE_SETS, EVERYONE, JOIN, UNNAMED, Key
from hvdbind.engines.native.aliasing import MemoryInUse
from hvdbind.engines.native.connection import connect
from hvdbind.engines.native.diagnostics.report import Stopwatch
from hvdbind.engines.native.diagnostics.timeline import Timeline
from hvdbind.engines.native.gpu.router import Router
from hvdbind.engines.native.operation import Agreement, Refusal
from hvdbind.engines.native.plan import WITH_SCHEDULERS, Plan, Runtime
from hvdbind.engines.native.progress import Progress
from hvdbind.engines.native.signature import Signature


def feature(transport: str, query: str) -> Any:
    """A library is enabled where the job uses it, and built wherever it could serve one."""
    return (
        query.startswith(f"{transport}_")
        or (query == "gloo_built" and has_gloo())
        or (query == "mpi_built" and has_mpi())
    )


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
            return any(name in frameworks for name in WITH_SCHEDULERS)

        limits = settings.stall_limits()
        connection = connect(transport, launch, comm, sets)
        endpoint = connection.endpoint
        self.name, self.place = connection.name, endpoint.place
        self.in_shared_memory = connection.in_shared_memory
        self.secret = connection.secret
        self._progress = Progress(endpoint, limits, runs_by_itself)
        self._endpoint = endpoint
        self._job = launch.job if launch.agent else None  # which outlasts an elastic job's resets
        self._router: Router | None = None
        self._router_lock = threading.Lock()  # a backward pass has a thread for each card
        self._runtime = Runtime(self._progress, MemoryInUse(), self._gpus)
        everyone = tuple(range(self.place.size))
        self._sets: dict[int, tuple[int, ...]] = {}
        for ranks in [everyone, *connection.all_sets]:
            self._register(ranks)
        self._initial = [everyone, *connection.own_sets]

    def _gpus(self) -> Router:
        from hvdbind.transports.nccl import Nccl

        with self._router_lock:
            if not self._router:
                library = Nccl(self.place.rank, self._endpoint.address)
                self._router = Router(library, self._endpoint, self._progress)
            return self._router

    def plan(self, submission: Submission) -> Plan:
        return Plan(submission, self._runtime)

    def refuse(self, members: Members, kind: str | None, name: str, reason: str) -> None:
        key = Key(self._runtime.members(members.ranks), kind or UNNAMED, name)
        self._progress.enqueue(Refusal(key, reason))

    def join(self, device: int) -> int:
        """`device` is where Horovod makes a joined rank's zeros. Here none are needed."""
        return self._agree(Signature(JOIN), self.place.rank)

    def initial_process_sets(self) -> list[Members]:
        known = list(self._sets.values())
        call = f"init with sets {[list(ranks) for ranks in known[1:]]}"
        drawn = self._agree(Signature(CHANGE_SETS, change=call), secrets.randbits(64))
        self._job = self._job or str(drawn)
        if path := settings.timeline():
            self.start_timeline(path, False)
        if settings.wants_report():
            self._progress.record_with(stopwatch=Stopwatch())
        return [Members(known.index(ranks), ranks) for ranks in self._initial]

    def add_process_set(self, ranks: tuple[int, ...]) -> Members:
        self._agree(Signature(CHANGE_SETS, change=f"add {list(ranks)}"))
        return self._register(ranks)

    def _register(self, ranks: tuple[int, ...]) -> Members:
        if self.place.rank not in ranks:
            self._endpoint.control.stay_out_of_the_way()
        free = next(number for number in itertools.count() if number not in self._sets)
        self._sets[free] = ranks
        return Members(free, ranks)

    def remove_process_set(self, members: Members) -> None:
        def end_communicators() -> None:
            if self._router:
                self._router.forget(members.ranks)

        change = Signature(CHANGE_SETS, change=f"remove {list(members.ranks)}")
        self._agree(change, in_order=end_communicators)
        del self._sets[members.id]

    def start_timeline(self, path: str, mark_cycles: bool) -> None:
        """There are no cycles to mark."""
        self.stop_timeline()
        self._progress.record_with(timeline=Timeline(path, str(self._job), self.place.rank))

    def stop_timeline(self) -> None:
        self._progress.record_with(timeline=None)

    def watch_hosts(self, state: Any) -> None:
        """hvdrun's news comes through its agent."""

    def feature(self, query: str) -> Any:
        return feature(self.name, query)

    def drain(self) -> None:
        if self._router:
            self._router.watchdog.drain()

    def close(self) -> int:
        return self._progress.close(self._router.close if self._router else None)

    def _agree(
        self, signature: Signature, number: int = 0, in_order: Callable[[], None] | None = None
    ) -> int:
        """Waits for every rank to say the same. Returns the number of the last one to do so.

        If they do, all call `in_order` between the same two ops.
        """
        operation = Agreement(Key(EVERYONE, signature.kind, ""), signature, self._progress.drive)
        operation.number = number
        if in_order:
            operation.when_done(lambda: None if operation.error else in_order())
        self._progress.submit(operation, blocking=True)
        (last,) = operation.wait()
        return int(last)
