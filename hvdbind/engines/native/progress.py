"""Carries submitted ops to their end.

All the work is in `_advance`: send our arrivals, read everyone's, and run what the matcher says is
ready. A caller that waits runs it itself. When nobody waits, a background thread does.
"""

from __future__ import annotations

import marshal
import sys
import threading
import time
from collections import deque
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, Callable

from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.settings import StallLimits
from hvdbind.contract.transport import RankLost, Transport
from hvdbind.engines.native import report
from hvdbind.engines.native.matcher import Match, Matcher
from hvdbind.engines.native.messages import DEPARTED, TIMES, Event, Key, ranks_in, title
from hvdbind.engines.native.operation import Operation, TensorOperation, reduction
from hvdbind.engines.native.recorder import Recorder
from hvdbind.engines.native.stalls import Vigil
from hvdbind.engines.native.transfers import Batch, reduce_payloads, transfer

TICK_SECONDS = 0.1  # between looks for dead and stalled ranks
RETRY_SECONDS = 0.001  # between tries to send while a rank is in the way
CLOSING_SECONDS = 2.0  # how long a closing rank waits for one that does not move

SHUT_DOWN = "has shut down or exited"
DIED = "has died or dropped out"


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
        self._matcher = Matcher(size)
        # Any thread may add to these three; each change is a single, atomic call.
        self._in_flight: dict[Key, Operation] = {}
        self._outbox: deque[Operation | Event] = deque()
        self._waited_on: dict[int, Operation] = {}  # by thread
        self._vigil = Vigil(rank, self._matcher, limits, self._waited_on, runs_by_itself)
        self._sent: deque[list[Event]] = deque()  # posted, and yet to come back in their turn
        self._lock = threading.RLock()
        self._advancing = False
        self._obstacle: int | None = None
        self._next_tick = 0.0
        self._closing_since: float | None = None
        self._failure: str | None = None
        self._predecessors: int | None = None
        self._moving: Batch = []  # kept after a failure, as a library may still hold its memory
        self._thread = threading.Thread(target=self._run_in_background, name="hvdbind", daemon=True)
        self._thread.start()

    def submit(self, operation: Operation, blocking: bool) -> None:
        if self._in_flight.setdefault(operation.key, operation) is not operation:
            raise ValueError(
                f"Duplicate name: {title(operation.key, operation.signature)} is still in flight. "
                "Wait for it first, or give this op another name."
            )
        self._outbox.append(operation)
        if not blocking:
            self._transport.nudge()
        if self._failure:
            self._fail_in_flight()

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
            position = self._advance(operation)
            while not operation.done:
                self._await_news(position, background=False)
                position = self._advance()
        finally:
            self._waited_on.pop(thread, None)
            if self._in_flight or self._obstacle is not None:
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
            if self._obstacle is not None or (self._in_flight and not self._waited_on):
                self._await_news(position, background=True)
            else:
                self._transport.doze(TICK_SECONDS)

    def _await_news(self, position: int, background: bool) -> None:
        timeout = TICK_SECONDS if self._obstacle is None else RETRY_SECONDS
        self._transport.wait(position, timeout, background)

    def _advance(self, awaited: Operation | None = None) -> int:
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
                if self._outbox or self._obstacle is not None:
                    message = self._send()
                    if awaited and self._take_shortcut(awaited, message):
                        return 0
                for sender, message in self._transport.read():
                    own = sender == self._rank
                    events = self._sent.popleft() if own else marshal.loads(message)
                    if verdicts := self._matcher.feed(sender, events):
                        self._carry_out(verdicts)
            except BaseException as error:
                # Half-done work cannot be resumed. Leaving fails the peers' ops too, with no hang.
                ours = isinstance(error, HorovodInternalError)
                cause = error if ours else repr(error)
                self._drop_out(f"Rank {self._rank} has dropped out of the job: {cause}")
                if not (ours or threading.current_thread() is self._thread):
                    raise  # such as a signal handler's
            finally:
                self._advancing = False
            return self._transport.position()

    def _send(self) -> bytes:
        message = b""
        if count := len(self._outbox):
            events: list[Event] = []
            room = self._transport.payload_bytes if count == 1 else 0  # several are better fused
            for _ in range(count):
                item = self._outbox.popleft()
                events.append(item.arrival(room) if isinstance(item, Operation) else item)
            self._sent.append(events)
            message = marshal.dumps(events, 2)  # version 2 skips the search for repeats
            self._transport.post(message)
        self._obstacle = self._transport.flush()
        return message

    def _take_shortcut(self, operation: Operation, message: bytes) -> bool:
        """When every rank sends the same lone arrival with its data, there is nothing to match."""
        if not (message and len(self._sent) == 1 and isinstance(operation, TensorOperation)):
            return False
        key, *_, payload = self._sent[0][0]
        if (
            key is not operation.key
            or type(payload) is not bytes
            or not self._matcher.is_clear_for(key)
        ):
            return False
        _, target, nbytes = operation.spans[0]  # the data is the end of the message
        how = reduction(operation.request, operation.request.specs[0][0])
        if not self._transport.reduce_alike(message, nbytes, target, how):
            return False
        self._sent.clear()
        self._matcher.skip()
        self._finish(operation, None)
        return True

    def _carry_out(self, verdicts: list[Match]) -> None:
        """Ops that one message made ready are fused: every rank sees the same messages."""
        batches: dict[int, Batch] = {}
        moving_nothing = []
        for match in verdicts:
            arrival = match.arrivals.get(self._rank)
            if arrival is None or isinstance(arrival[1], str):
                continue
            operation = self._in_flight[match.key]
            if match.error or not isinstance(operation, TensorOperation):
                moving_nothing.append((operation, match))
            elif reduce_payloads(operation, match):
                self._finish(operation, None)
            else:
                batches.setdefault(match.present, []).append((operation, match))
        for present, batch in batches.items():
            error = self._transfer(ranks_in(present), batch)
            for operation, match in batch:
                self._finish(operation, error and f"{match.title} {error}")
        for operation, match in moving_nothing:
            operation.hear(match.arrivals)
            self._finish(operation, match.error)

    def _transfer(self, ranks: tuple[int, ...], batch: Batch) -> str | None:
        turn = ranks, batch[0][1].serial, partial(self._on_delay, ranks, batch)
        self._moving = batch
        recording = self.recorder and self.recorder.during(report.TRANSFERRING, ops=len(batch))
        try:
            with recording or nullcontext():
                transfer(self._transport, turn, self._rank, batch)
        except RankLost as lost:
            return f"needs rank {lost.rank}, which {DIED}."
        self._moving = []
        return None

    def _finish(self, operation: Operation, error: str | None) -> None:
        """Frees the name first: a caller that sees the op done may reuse it at once."""
        del self._in_flight[operation.key]
        try:
            operation.finish(error)
        finally:
            if not operation.done:
                operation.finish(f"The result of {operation.key[2]!r} could not be delivered.")

    def _tick(self) -> None:
        self._next_tick = time.monotonic() + TICK_SECONDS
        if self._in_flight:
            for rank in range(self._size):
                if rank not in self._matcher.departures and self._transport.is_gone(rank):
                    self._outbox.append((DEPARTED, rank, DIED))
        if note := self._vigil.look(self._obstacle):
            self._outbox.append(note)
        self._flush_timeline()

    def _on_delay(self, ranks: tuple[int, ...], batch: Batch, slow: int) -> None:
        if self._out_of_time():
            raise HorovodInternalError(f"shut down while waiting for rank {slow}")
        self._flush_timeline()
        self._vigil.look_at_transfer(ranks, [match for _, match in batch], slow)

    def _flush_timeline(self) -> None:
        if self.recorder and self.recorder.timeline:
            self.recorder.timeline.flush()

    def _out_of_time(self) -> bool:
        since = self._closing_since
        return since is not None and time.monotonic() - since > CLOSING_SECONDS

    def _drop_out(self, reason: str) -> None:
        self._failure = self._failure or reason
        self._count_predecessors()
        self._transport.close()
        self._transport.nudge()
        self._fail_in_flight()

    def _fail_in_flight(self) -> None:
        self._outbox.clear()
        with suppress(KeyError):
            while True:
                self._in_flight.popitem()[1].finish(self._failure)
