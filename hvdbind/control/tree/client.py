"""Control across hosts, as a rank has it: one link to a relay."""

from __future__ import annotations

import select
import socket
import threading
import time
from contextlib import suppress

from hvdbind.contract.errors import HorovodInternalError
from hvdbind.contract.messages import EVERYONE, Batch, Event, Outcome, Request, Status
from hvdbind.control import links
from hvdbind.control.naming import mask_of, name_silent_relay
from hvdbind.control.store import Store
from hvdbind.control.tree import uplink
from hvdbind.control.tree.relay import SILENT_TICKS, forget_answered
from hvdbind.control.tree.uplink import RelayAddress, Tree
from hvdbind.control.wire_format import Failure, decode, encode

PAYLOAD_BYTES = 64 << 10  # that any link of the tree carries for one op


class TreeControl:
    """A thread that waits reads the socket itself, as a listener would cost a second wake-up."""

    def __init__(self, tree: Tree, relay: RelayAddress, rank: int, store: Store) -> None:
        self._relay, self._store = relay, store
        self._link = uplink.connect(tree, relay, 1 << rank)
        self._silent_seconds = SILENT_TICKS * tree.tick_seconds
        self._status = Status({}, {}, {})
        self._unanswered = 0  # requests
        self._quiet_since = 0.0
        self._failure: str | None = None
        self._position = 0
        # One waiting thread polls, and any others wait for it to end.
        self._polling = False
        self._news = threading.Condition()
        self._woken = threading.Event()
        self._interrupted, self._interrupter = socket.socketpair()
        self._poller = select.poll()
        for connection in (self._link.socket, self._interrupted):
            self._poller.register(connection, select.POLLIN)

    def payload_limit(self, members: int, combinable: bool) -> int:
        return PAYLOAD_BYTES if combinable else PAYLOAD_BYTES // members

    def stay_out_of_the_way(self) -> None:
        """Relays send a rank nothing about the sets that it is not in."""

    def post(self, events: list[Event]) -> None:
        if not self._unanswered:
            self._quiet_since = time.monotonic()
        self._unanswered += sum(isinstance(event, Request) for event in events)
        self._link.send(encode(events))

    def flush(self) -> str | None:
        self._link.flush()
        return name_silent_relay(self._relay.host) if self._link.is_backed_up() else None

    def read(self) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for message in self._receive():
            for record in decode(message):
                if isinstance(record, Status):
                    self._status = record
                elif isinstance(record, Failure):
                    self._failure = record.reason
                else:
                    self._unanswered -= len(record.responses) if isinstance(record, Batch) else 0
                    forget_answered(self._status, record)
                    self._status.silent.clear()
                    outcomes.append(record)
        if outcomes:
            self._position += 1
            self._interrupt()
        else:
            self._store.check()
            if self._failure:
                raise HorovodInternalError(self._failure)
        return outcomes

    def _receive(self) -> list[bytes]:
        try:
            messages = self._link.receive()
        except OSError as error:
            self._failure = self._failure or uplink.explain_loss(self._relay, error)
            return []
        if messages:
            self._quiet_since = time.monotonic()
        return messages

    def status(self) -> Status:
        if self._unanswered and time.monotonic() - self._quiet_since > self._silent_seconds:
            return self._status._replace(silent={self._relay.host: EVERYONE})
        return self._status

    def position(self) -> int:
        return self._position

    def wait(self, position: int, timeout: float, background: bool) -> None:
        with self._news:
            has_news = self._position != position or (background and self._woken.is_set())
            if polls := not (has_news or self._polling):
                self._polling = True
            elif not has_news:
                self._news.wait(timeout)
        if polls:
            self._poll(timeout)
        if background:
            self._woken.clear()

    def _poll(self, timeout: float) -> None:
        try:
            for fd, _ in self._poller.poll(timeout * 1000):
                if fd == self._interrupted.fileno():
                    with suppress(OSError):
                        self._interrupted.recv(4096, socket.MSG_DONTWAIT)
        finally:
            with self._news:
                self._polling = False
                self._news.notify_all()

    def _interrupt(self) -> None:
        with self._news:
            if self._polling:
                with suppress(OSError):
                    self._interrupter.send(b".", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def sleep(self, timeout: float) -> None:
        self._woken.wait(timeout)
        self._woken.clear()

    def wake(self) -> None:
        if not self._woken.is_set():
            self._woken.set()
            self._interrupt()

    def gone(self) -> int:
        return mask_of(self._store.gone)

    def close(self) -> None:
        for connection in (self._link.socket, self._interrupter, self._interrupted):
            links.close(connection)
