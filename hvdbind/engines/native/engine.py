"""The Engine interface over the compiled core, and the three threads that serve the core."""

from __future__ import annotations

import itertools
import logging
import secrets
import sys
import threading
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, Callable

from hvdbind import _native
from hvdbind.bootstrap import host, mpi, settings
from hvdbind.bootstrap.launch import Launch
from hvdbind.contract.engine import Members, Submission
from hvdbind.contract.framework import Framework, Tensor, UnscheduledFramework
from hvdbind.contract.ops import CHANGE_SETS, JOIN
from hvdbind.engines.native.bulletin import Bulletin
from hvdbind.engines.native.connection import connect
from hvdbind.engines.native.plans import Description
from hvdbind.engines.native.recording import Recorder
from hvdbind.engines.native.staging import Staging
from hvdbind.engines.native.stalls import StallInspector
from hvdbind.engines.native.wording import SHUT_DOWN, Wording
from hvdbind.status import posting

if TYPE_CHECKING:
    from hvdbind.engines.native.gpu import Router

TICK_SECONDS = 0.1  # between looks for stalls
WITH_SCHEDULERS = ("tensorflow", "mxnet", "jax")  # which submit from threads that Python cannot see


def feature(transport: str, query: str) -> Any:
    """A library is enabled where the job uses it, and built wherever it could serve one."""
    return (
        query.startswith(f"{transport}_")
        or (query == "gloo_built" and host.has_gloo())
        or (query == "mpi_built" and mpi.has_mpi())
    )


class NativeEngine:
    def __init__(
        self, transport: str, launch: Launch, comm: Any, sets: Sequence[Any],
        frameworks: Collection[str],
    ) -> None:  # fmt: skip
        """`frameworks` is those imported, now or later."""

        def runs_by_itself() -> bool:
            return any(name in frameworks for name in WITH_SCHEDULERS)

        limits = settings.stall_limits()
        self._connection = connection = connect(transport, launch, comm, sets)
        self.name, self.place, self.secret = connection.name, connection.place, connection.secret
        self.in_shared_memory = connection.network is None
        self.host_ranks = connection.host_ranks
        rank, size = self.place.rank, self.place.size
        self._wording = Wording(rank)
        self._core = _native.Engine(rank, size, self._wording, connection.arena, connection.network)
        posting.follow(self._core)
        if connection.network:
            connection.network.carrier.on_departure(self._core.report_gone)
        self._recorder = Recorder(self._core, rank, self._wording)
        self._inspector = StallInspector(self._core, rank, limits, runs_by_itself)
        self.bulletin = Bulletin(self._core, rank, limits)
        self._job = launch.job if launch.agent else None  # which outlasts an elastic job's resets
        self._router: Router | None = None
        self._router_lock = threading.Lock()  # a backward pass has a thread for each card
        everyone = tuple(range(size))
        self._sets = dict(enumerate([everyone, *connection.all_sets]))
        self._initial = [everyone, *connection.own_sets]
        self._threads = [
            threading.Thread(target=target, name=f"hvdbind {name}", daemon=True)
            for name, target in [
                ("progress", self._core.run),
                ("callbacks", self._call_back),
                ("watch", self._watch),
            ]
        ]
        for thread in self._threads:
            thread.start()

    def start(
        self, submission: Submission, blocking: bool, keep: Callable[[_native.Plan], None] | None
    ) -> _native.Handle:
        description = Description(submission, self.place, self._stage)
        if 0 not in self.host_ranks:
            description.spares_the_link = set(description.ranks).issubset(self.host_ranks)
        plan = _native.Plan(self._core, description)
        if keep:
            keep(plan)
        return plan.start(submission.tensors, submission.name, blocking)

    def _stage(
        self, plan: Description, tensors: Sequence[Tensor], blocking: bool
    ) -> Staging | None:
        """A receiver that has used no GPU so far takes its message through host memory."""
        assert isinstance(plan.framework, UnscheduledFramework)
        is_on_a_gpu = any(spec.device == "cuda" for spec in plan.specs)
        if is_on_a_gpu or (not tensors and plan.framework.is_using_cuda()):
            return self._gpus().stage(plan, tensors, blocking)
        return Staging(plan, tensors) if tensors else None

    def _gpus(self) -> Router:
        from hvdbind.engines.native.gpu import Router

        with self._router_lock:
            if not self._router:
                self._router = Router(self._core, self.place, self._connection.address)
            return self._router

    def refuse(self, members: Members, kind: str | None, name: str, reason: str) -> None:
        refused = Submission(Framework(), "op", members, name, named=bool(kind))
        description = Description(refused, self.place, self._stage)
        description.kind = kind or refused.kind
        _native.Plan(self._core, description).refuse(name, reason)

    def join(self, device: int) -> int:
        """`device` is where Horovod makes a joined rank's zeros. Here none are needed."""
        return self._agree(JOIN).last_rank()

    def initial_process_sets(self) -> list[Members]:
        known = list(self._sets.values())
        call = f"init with sets {[list(ranks) for ranks in known[1:]]}"
        drawn = self._agree(CHANGE_SETS, call, "" if self.place.rank else secrets.token_hex(8))
        self._job = self._job or drawn.root_header()
        if path := settings.timeline():
            self.start_timeline(path, False)
        if settings.wants_report():
            network = self._connection.network
            self._recorder.start_stopwatch(network.link_speeds if network else {})
        return [Members(known.index(ranks), ranks) for ranks in self._initial]

    def add_process_set(self, ranks: tuple[int, ...]) -> Members:
        self._agree(CHANGE_SETS, f"add {list(ranks)}")
        free = next(number for number in itertools.count() if number not in self._sets)
        self._sets[free] = ranks
        return Members(free, ranks)

    def remove_process_set(self, members: Members) -> None:
        def end_communicators() -> None:
            if self._router:
                self._router.forget(members.ranks)

        self._agree(CHANGE_SETS, f"remove {list(members.ranks)}", in_order=end_communicators)
        del self._sets[members.id]

    def _agree(
        self, kind: str, change: str = "", header: str = "",
        in_order: Callable[[], None] | None = None,
    ) -> _native.Handle:  # fmt: skip
        """Waits for every rank to say the same. All call `in_order` between the same two ops."""
        everyone = Submission(Framework(), kind, Members(0, self._sets[0]), "", named=True)
        description = Description(
            everyone, self.place, lambda *_: _InOrder(in_order), change, header
        )
        description.is_assisted = bool(in_order)
        handle = _native.Plan(self._core, description).start((), "", True)
        handle.wait()
        return handle

    def start_timeline(self, path: str, mark_cycles: bool) -> None:
        """There are no cycles to mark."""
        self._recorder.start_timeline(path, str(self._job))

    def stop_timeline(self) -> None:
        self._recorder.stop_timeline()

    def watch_hosts(self, state: Any) -> None:
        """hvdrun's news comes through its agent."""

    def feature(self, query: str) -> Any:
        return feature(self.name, query)

    def drain(self) -> None:
        if self._router:
            self._router.watchdog.drain()

    def close(self) -> int:
        try:
            self._recorder.publish_times()
            self._core.depart()
            if self._router:
                self._router.close()
        finally:
            self._core.drop_out(SHUT_DOWN)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()
        self._recorder.stop_timeline()
        departures = self._core.departures()
        if departures.ours_was_last and (table := self._recorder.table()):  # it has heard from all
            print(table, file=sys.stderr)
        return departures.before_ours

    def _call_back(self) -> None:
        while callbacks := self._core.await_callbacks():
            _call_each(callbacks)

    def _watch(self) -> None:
        """Does all that needs Python and no op's speed, until this rank has left the job."""
        has_left = False
        while not has_left:
            has_left = self._core.departures().has_left
            try:
                for note in self._core.await_notes(TICK_SECONDS):
                    self._inspector.hear(note)
                    self._recorder.hear(note)
                    self.bulletin.hear(note)
                _call_each(self._core.sweep())
                self._recorder.flush()
                if not has_left:
                    self._connection.check()
                    self._inspector.look()
            except Exception as error:
                self._core.drop_out(self._wording.dropped_out(self._wording.cause(error)))
        self._threads[0].join()
        self._connection.close()


def _call_each(callbacks: list[Callable[[], None]]) -> None:
    """It empties the list, which would keep their tensors."""
    while callbacks:
        try:
            callbacks.pop(0)()
        except Exception:
            logging.getLogger("hvdbind").exception("hvdbind: an op's callback has failed.")


class _InOrder:
    """Takes a Staging's place, so that the core makes a call when an op has its turn."""

    card, extents = "", ()

    def __init__(self, call: Callable[[], None] | None) -> None:
        self.deliver = call

    def abandon(self) -> None:
        """If the op has matched, the other ranks make the call, and so must this one."""

    def results(self) -> list[Tensor]:
        return []
