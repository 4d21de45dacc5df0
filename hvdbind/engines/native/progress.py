"""Carries submitted ops to their end.

All the work is in `_advance`: send our arrivals, read everyone's, and run what the matcher says is
ready. A caller that waits runs it itself. When nobody waits, a background thread does.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, Callable

from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.framework import Tensor
from hvdbind.contract.settings import StallLimits
from hvdbind.contract.transport import RankLost, Span, Transport
from hvdbind.engines.native import report
from hvdbind.engines.native.executor import Executor
from hvdbind.engines.native.mailbox import Mailbox
from hvdbind.engines.native.matcher import Matcher
from hvdbind.engines.native.messages import (
    DEPARTED,
    DIED,
    SHUT_DOWN,
    TIMES,
    Event,
    Key,
    Signature,
    lost_in_transfer,
    title,
)
from hvdbind.engines.native.operation import Operation, TensorOperation
from hvdbind.engines.native.recorder import Recorder
from hvdbind.engines.native.routine import AllreduceRoutine
from hvdbind.engines.native.stalls import Vigil

TICK_SECONDS = 0.1  # between looks for dead and stalled ranks
RETRY_SECONDS = 0.001  # between tries to send while a rank is in the way
CLOSING_SECONDS = 2.0  # how long a closing rank waits for one that does not move


class Progress:
    def __init__(
        self,
        transport: Transport,
        rank: int,
        size: int,
        limits: StallLimits,
        runs_by_itself: Callable[[], bool],
    ) -> None:
        self.recorder: Recorder | None = None
        self._transport = transport
        self._rank = rank
        self._size = size
        self._matcher = Matcher()
        self._mailbox = Mailbox(transport, rank)
        self._executor = Executor(transport, rank, self._on_delay)
        # Any thread may add to these three; each change is a single, atomic call.
        self._in_flight, self._outbox = self._executor.in_flight, self._mailbox.outbox
        self._waited_on: dict[int, Operation] = {}  # by thread
        self._vigil = Vigil(rank, self._matcher, limits, self._waited_on, runs_by_itself)
        self._lock = threading.RLock()
        self._advancing = False
        self._next_tick = 0.0
        self._closing_since: float | None = None
        self._failure: str | None = None
        self._predecessors: int | None = None
        self._thread = threading.Thread(target=self._run_in_background, name="hvdbind", daemon=True)
        self._thread.start()

    def submit(self, operation: Operation, blocking: bool) -> None:
        self._executor.admit(operation)
        self._outbox.append(operation)
        if not blocking:
            self._transport.nudge()
        if self._failure:
            self._outbox.clear()
            self._executor.fail_all(self._failure)

    def attempt(
        self, routine: AllreduceRoutine, header: bytes, span: Span, tensor: Tensor, name: str | None
    ) -> TensorOperation | bool:
        """When an idle rank hears its own message from everyone, there is nothing to match."""
        with self._lock:
            busy = self._advancing or self._in_flight or self._outbox or self.recorder
            if busy or self._failure or not self._matcher.is_clear():
                return False
            try:
                self._advancing = True
                alike = self._transport.post_alike(header, span, routine.carried_bytes, routine.how)
                if alike is None:
                    return False
                if not alike:
                    operation = TensorOperation(routine.request_for(tensor, name), self.drive)
                    self._executor.admit(operation)
                    self._mailbox.expect_own()
                    return operation
                serial = self._matcher.skip()
                if span[2] > routine.carried_bytes:
                    return self._transfer(routine, span, serial, tensor, name)
                return True
            except BaseException as error:
                self._give_up(error)
                return False
            finally:
                self._advancing = False

    def _transfer(
        self, routine: AllreduceRoutine, span: Span, serial: int, tensor: Tensor, name: str | None
    ) -> TensorOperation | bool:
        ranks, key = routine.request.members.ranks, routine.key
        op = (*key[:2], name) if name else key, routine.signature
        turn = ranks, serial, partial(self._on_delay, ranks, serial, [op])
        try:
            self._transport.allreduce(turn, [span], routine.how)
        except RankLost as lost:
            failed = TensorOperation(routine.request_for(tensor, name), self.drive)
            failed.finish(lost_in_transfer(title(*op), lost.rank))
            return failed
        return True

    def announce(self, event: Event) -> None:
        self._outbox.append(event)
        self._transport.nudge()

    def drive(self, operation: Operation) -> None:
        if self.recorder:
            with self.recorder.during(report.WAITING, op=operation.key[2]):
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
                self._transport.nudge()

    def record_with(self, **parts: Any) -> None:
        """Sets the recorder's `timeline` or `stopwatch`. None ends one."""
        with self._lock:
            old = self.recorder or Recorder()
            new = old._replace(**parts)
            self.recorder = new if any(new) else None
            if old.timeline and old.timeline is not new.timeline:
                old.timeline.close()

    def close(self) -> int:
        """Finishes the ops that are ready, since peers are counting on us, and fails the rest.

        Returns how many ranks it saw leave first.
        """
        self._count_predecessors()
        self._closing_since = time.monotonic()
        if self.recorder and self.recorder.stopwatch:
            self._outbox.append((TIMES, self.recorder.stopwatch.read()))
        self._outbox.append((DEPARTED, self._rank, SHUT_DOWN))
        position = self._advance()
        while not (self._failure or self._rank in self._matcher.departures or self._out_of_time()):
            self._await_news(position, background=False)
            position = self._advance()
        with self._lock:
            self._drop_out("Horovod has been shut down.")
        self._thread.join()
        self.record_with(timeline=None)
        if self._matcher.times and list(self._matcher.departures)[self._size - 1 :] == [self._rank]:
            print(report.table(self._matcher.times), file=sys.stderr)  # the last to leave knows all
        return self._predecessors or 0

    def _count_predecessors(self) -> None:
        if self._predecessors is None:
            known, is_gone = self._matcher.departures, self._transport.is_gone
            others = (rank for rank in range(self._size) if rank != self._rank)
            self._predecessors = sum(rank in known or is_gone(rank) for rank in others)

    def _run_in_background(self) -> None:
        while not self._failure:
            position = self._advance()
            if self._mailbox.obstacle is not None or (self._in_flight and not self._waited_on):
                self._await_news(position, background=True)
            else:
                self._transport.doze(TICK_SECONDS)

    def _await_news(self, position: int, background: bool) -> None:
        timeout = TICK_SECONDS if self._mailbox.obstacle is None else RETRY_SECONDS
        self._transport.wait(position, timeout, background)

    def _advance(self) -> int:
        """Returns a position in the transport up to which everything has been dealt with."""
        with self._lock:
            if self._advancing:
                raise HorovodInternalError(
                    "A signal handler or finalizer waited for a collective in the middle of "
                    "another. Set a flag there instead, and act on it in the main loop."
                )
            if self._failure:
                return 0
            try:
                self._advancing = True
                if time.monotonic() >= self._next_tick:
                    self._tick()
                self._mailbox.send()
                for sender, events in self._mailbox.receive():
                    if verdicts := self._matcher.feed(sender, events):
                        self._executor.carry_out(verdicts, self.recorder)
            except BaseException as error:
                self._give_up(error)
            finally:
                self._advancing = False
            return self._transport.position()

    def _tick(self) -> None:
        self._next_tick = time.monotonic() + TICK_SECONDS
        if self._in_flight:
            for rank in range(self._size):
                if rank not in self._matcher.departures and self._transport.is_gone(rank):
                    self._outbox.append((DEPARTED, rank, DIED))
        if note := self._vigil.look(self._mailbox.obstacle):
            self._outbox.append(note)
        self._flush_timeline()

    def _on_delay(
        self, ranks: tuple[int, ...], serial: int, ops: Sequence[tuple[Key, Signature]], slow: int
    ) -> None:
        if self._out_of_time():
            raise HorovodInternalError(f"shut down while waiting for rank {slow}")
        self._flush_timeline()
        self._vigil.look_at_transfer(ranks, serial, [title(*op) for op in ops], slow)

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
        self._drop_out(f"Rank {self._rank} has dropped out of the job: {cause}")
        if not (ours or threading.current_thread() is self._thread):
            raise error  # such as a signal handler's

    def _drop_out(self, reason: str) -> None:
        self._failure = self._failure or reason
        self._count_predecessors()
        self._transport.close()
        self._transport.nudge()
        self._outbox.clear()
        self._executor.fail_all(self._failure)
