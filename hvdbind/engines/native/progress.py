"""Carries submitted ops to their end.

All the work is in `_advance`: send our requests, read the responses, and run what is ready.
A caller that waits runs it itself. When nobody waits, a background thread does.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Callable

from hvdbind.bootstrap.settings import StallLimits
from hvdbind.contract.control import Endpoint
from hvdbind.contract.engine import NAME_TAKEN_SECONDS
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.framework import Tensor
from hvdbind.contract.messages import (
    DIED,
    EVERYONE,
    SHUT_DOWN,
    UNNAMED,
    Batch,
    Departure,
    Event,
    Key,
    Times,
)
from hvdbind.control.naming import needs_rank, title
from hvdbind.control.shm_log import SharedMemoryLog
from hvdbind.engines.native.diagnostics import report
from hvdbind.engines.native.diagnostics.recorder import Recorder
from hvdbind.engines.native.diagnostics.stalls import StallInspector
from hvdbind.engines.native.executor import Executor
from hvdbind.engines.native.mailbox import Mailbox
from hvdbind.engines.native.operation import Operation

if TYPE_CHECKING:
    from hvdbind.engines.native.plan import Plan

TICK_SECONDS = 0.1  # between looks for dead and stalled ranks
RETRY_SECONDS = 0.001  # between tries to send while a rank is in the way
BURST_GAP_SECONDS = 0.0003  # async ops that follow each other sooner are a burst
BURST_PAUSE_SECONDS = 0.002
CLOSING_SECONDS = 2.0  # how long a closing rank waits for one that does not move


class Progress:
    def __init__(
        self, endpoint: Endpoint, limits: StallLimits, runs_by_itself: Callable[[], bool]
    ) -> None:
        self.recorder: Recorder | None = None
        self.rank, self.size = rank, size = endpoint.place.rank, endpoint.place.size
        self._control = control = endpoint.control
        self._log = control if isinstance(control, SharedMemoryLog) else None
        self.on_one_host, self.payload_limit = bool(self._log), control.payload_limit
        self._disconnect = endpoint.close
        self._mailbox = Mailbox(control)
        self._executor = Executor(endpoint.transport, rank, size, self._on_delay, self.enqueue)
        # Any thread may add to these three; each change is a single, atomic call.
        self._in_flight, self._outbox = self._executor.in_flight, self._mailbox.outbox
        self._waited_on: dict[int, Operation] = {}  # by thread
        self._recent: dict[Key, float] = {}  # until when each name is taken
        self._inbox = self._mailbox.inbox
        self._inspector = StallInspector(
            rank, self._mailbox, limits, self._in_flight, self._waited_on, runs_by_itself
        )
        self._departed = self._shut_down = 0  # ranks, and those of them that meant to
        self._is_last = False  # to depart
        self._times: dict[int, dict[str, float]] = {}
        self._lock = threading.RLock()
        self._advancing = False
        self._next_tick = self._last_submitted = self._burst_until = 0.0
        self._closing_since: float | None = None
        self.failure: str | None = None
        self._predecessors: int | None = None
        self._thread = threading.Thread(target=self._run_in_background, name="hvdbind", daemon=True)
        self._thread.start()

    def submit(self, operation: Operation, blocking: bool, scheduled: bool = False) -> None:
        """`scheduled` says that a framework waits for it in a scheduler of its own."""
        key, recent = operation.key, self._recent
        if key in recent and time.monotonic() < recent.get(key, 0):
            raise _duplicate(operation)
        holder = self._in_flight.setdefault(key, operation)
        if holder is operation:
            operation.recent = recent
            if key.scope != UNNAMED and not blocking:
                recent[key] = time.monotonic() + NAME_TAKEN_SECONDS
            if not (blocking or scheduled):
                now = time.monotonic()
                if now < self._last_submitted + BURST_GAP_SECONDS:
                    self._burst_until = now + BURST_GAP_SECONDS
                self._last_submitted = now
            self._post(operation, blocking)
        elif holder.is_users:
            raise _duplicate(operation)
        else:
            self.enqueue(operation)
        if self.recorder:
            self.recorder.follow(operation, scheduled)

    def enqueue(self, operation: Operation) -> None:
        """Submits it as soon as its key is free."""
        holder = self._in_flight.setdefault(operation.key, operation)
        if holder is operation:
            self._post(operation, blocking=False)
        else:
            holder.when_done(partial(self.enqueue, operation))

    def _post(self, operation: Operation, blocking: bool) -> None:
        self._outbox.append(operation)
        if not blocking:
            self._control.wake()
        if self.failure:
            self._outbox.clear()
            self._executor.fail_all(self.failure)

    def attempt(
        self, plan: Plan, name: str, message: bytes, span: tuple[int, int, int],
        tensors: Sequence[Tensor],
    ) -> Operation | bool:  # fmt: skip
        """True if the op is done, False if nothing was sent, or else the op to wait for."""
        with self._lock:
            busy = self._advancing or self._in_flight or self._outbox or self._inbox
            if busy or self._recent or self.failure or self.recorder or not (log := self._log):
                return False
            try:
                self._advancing = True
                self._attempted = plan, name
                outcome = log.run_if_agreed(plan, name, message, span, self._on_delay_in_c)
                if outcome is True or outcome is None:
                    return bool(outcome)
                operation = plan.operation(name, tensors, None)
                if outcome is False:
                    self._adopt(operation)
                else:
                    operation.finish(needs_rank(operation.title, outcome, DIED))
                return operation
            except BaseException as error:
                self._give_up(error)
                return False
            finally:
                self._advancing = False

    def _adopt(self, operation: Operation) -> None:
        """Its request is in the log already."""
        if self._in_flight.setdefault(operation.key, operation) is not operation:
            raise HorovodInternalError(f"two threads have submitted {operation.title} at once.")

    def _on_delay_in_c(self, slow: int) -> None:
        plan, name = self._attempted
        titles = [title(Key(plan.mask, plan.scope, name), plan.kind)]
        assert self._log
        self._on_delay(plan.ranks, self._log.matcher.serial, lambda: titles, slow)

    def announce(self, event: Event) -> None:
        self._outbox.append(event)
        self._control.wake()

    def drive(self, operation: Operation) -> None:
        if self.recorder:
            with self.recorder.during(report.WAITING, op=operation.key.name):
                self._drive(operation)
        else:
            self._drive(operation)

    def _drive(self, operation: Operation) -> None:
        thread = threading.get_ident()
        self._waited_on[thread] = operation
        try:
            position = self._advance()
            while not operation.done:
                self._await_news(position, background=False)
                position = self._advance()
        finally:
            self._waited_on.pop(thread, None)
            if self._in_flight or self._mailbox.obstacle is not None:
                self._control.wake()

    def record_with(self, **parts: Any) -> None:
        """Sets the recorder's `timeline` or `stopwatch`. None ends one."""
        with self._lock:
            old = self.recorder or Recorder()
            new = old._replace(**parts)
            self.recorder = new if any(new) else None
            if old.timeline and old.timeline is not new.timeline:
                old.timeline.close()

    def close(self, before_leaving: Callable[[], None] | None) -> int:
        """Finishes the ops that are ready, since peers are counting on us, and fails the rest.

        Returns how many ranks it saw leave first.
        """
        self._count_predecessors()
        self._closing_since = time.monotonic()
        if self.recorder and self.recorder.stopwatch:
            self._outbox.append(Times(self.rank, self.recorder.stopwatch.read()))
        self._outbox.append(Departure(1 << self.rank, SHUT_DOWN))
        position = self._advance()
        while not (self.failure or self._departed >> self.rank & 1 or self._out_of_time()):
            self._await_news(position, background=False)
            position = self._advance()
        try:
            if before_leaving:
                before_leaving()
        finally:
            with self._lock:
                self._drop_out("Horovod has been shut down.")
        self._thread.join()
        self.record_with(timeline=None)
        if self._times and self._is_last:  # which has heard from all
            print(report.table(self._times), file=sys.stderr)
        return self._predecessors or 0

    def lost_ranks(self) -> int:
        """Any thread may ask, without the lock."""
        return EVERYONE if self.failure else self._control.gone() & ~self._shut_down

    def drop_out(self, reason: str, patience: float) -> None:
        """For another thread. The one that holds the lock may be blocked for good."""
        if self._lock.acquire(timeout=patience):
            try:
                self._drop_out(reason)
            finally:
                self._lock.release()

    def _count_predecessors(self) -> None:
        if self._predecessors is None:
            others = (self._departed | self._control.gone()) & ~(1 << self.rank)
            self._predecessors = bin(others).count("1")

    def _run_in_background(self) -> None:
        while not self.failure:
            if time.monotonic() < self._burst_until:  # or the threads would swap the GIL at each op
                time.sleep(BURST_PAUSE_SECONDS)
            position = self._advance()
            if self._mailbox.obstacle is not None or (self._in_flight and not self._waited_on):
                self._await_news(position, background=True)
            else:
                self._control.sleep(TICK_SECONDS)

    def _await_news(self, position: int, background: bool) -> None:
        timeout = TICK_SECONDS if self._mailbox.obstacle is None else RETRY_SECONDS
        self._control.wait(position, timeout, background)

    def _advance(self) -> int:
        """Returns a position in the log up to which everything has been dealt with."""
        with self._lock:
            if self._advancing:
                raise HorovodInternalError(
                    "A signal handler or finalizer waited for a collective in the middle of "
                    "another. Set a flag there instead, and act on it in the main loop."
                )
            if self.failure:
                return 0
            try:
                self._advancing = True
                if time.monotonic() >= self._next_tick:
                    self._tick()
                self._mailbox.send()
                self._mailbox.collect()
                if self._mailbox.claims:
                    self._inspector.settle_claims()
                while self._inbox:  # to which a transfer that stalls may add
                    outcome = self._inbox.popleft()
                    if isinstance(outcome, Batch):
                        self._executor.carry_out(outcome, self.recorder)
                    else:
                        self._take_note(outcome)
            except BaseException as error:
                self._give_up(error)
            finally:
                self._advancing = False
            return self._control.position()

    def _take_note(self, note: object) -> None:
        if isinstance(note, Times):
            self._times[note.rank] = note.seconds
        elif isinstance(note, Departure):
            self._departed |= note.ranks
            self._shut_down |= note.ranks if note.how == SHUT_DOWN else 0
            self._is_last = note.ranks == 1 << self.rank and self._departed + 1 == 1 << self.size

    def _tick(self) -> None:
        now = time.monotonic()
        self._next_tick = now + TICK_SECONDS
        for key, free_from in self._recent.copy().items():
            if free_from < now:
                self._recent.pop(key, None)
        self._mailbox.collect()
        if self._in_flight and (died := self._control.gone() & ~self._departed):
            self._outbox.append(Departure(died, DIED))
        if note := self._inspector.look():
            self._outbox.append(note)
        self._flush_timeline()

    def _on_delay(
        self, ranks: tuple[int, ...], serial: int, titles: Callable[[], Iterable[str]], slow: int
    ) -> None:
        if self._out_of_time():
            raise HorovodInternalError(f"shut down while waiting for rank {slow}")
        self._flush_timeline()
        self._inspector.look_at_transfer(ranks, serial, titles, slow)

    def _flush_timeline(self) -> None:
        if self.recorder and self.recorder.timeline:
            self.recorder.timeline.flush()

    def _out_of_time(self) -> bool:
        since = self._closing_since
        return since is not None and time.monotonic() - since > CLOSING_SECONDS

    def _give_up(self, error: BaseException) -> None:
        """Half-done work cannot be resumed. Leaving fails the peers' ops too, with no hang."""
        ours = isinstance(error, HorovodInternalError)
        cause = error if ours else repr(error)
        self._drop_out(f"Rank {self.rank} has dropped out of the job: {cause}")
        if not (ours or threading.current_thread() is self._thread):
            raise error  # such as a signal handler's

    def _drop_out(self, reason: str) -> None:
        self.failure = self.failure or reason
        self._count_predecessors()
        self._disconnect()
        self._control.wake()
        self._outbox.clear()
        self._executor.fail_all(self.failure)


def _duplicate(operation: Operation) -> ValueError:
    return ValueError(
        f"Duplicate name: {operation.title} is still in flight. "
        "Wait for it first, or give this op another name."
    )
