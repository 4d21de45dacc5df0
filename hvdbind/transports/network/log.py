"""The ordered messages of a job across hosts, and what else its ranks learn from the hub."""

from __future__ import annotations

import marshal
import threading
from collections import deque
from typing import Any, Callable

from hvdbind.contract import settings
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.hub.client import Connection

_ENGINE, _ENTRY = b"e", b"k"
CLOSING_SECONDS = 1.0


class NetworkLog:
    """Besides the engine's messages it carries entries: values by key, which any rank may read."""

    def __init__(self, connection: Connection) -> None:
        self.entries: dict[str, Any] = {}
        self.gone: list[int] = []  # in order of going
        self.on_entry: Callable[[int, str], None] = lambda sender, key: None
        self.failure: str | None = None
        self._connection = connection
        self._unread: deque[tuple[int, bytes]] = deque()
        self._position = 0
        self._news = threading.Condition()
        self._nudged = threading.Event()
        self._thread = threading.Thread(target=self._listen, name="hvdbind hub", daemon=True)
        self._thread.start()

    def _listen(self) -> None:
        for sender, body in self._connection.records():
            if not body:
                self.gone.append(sender)
            elif body.startswith(_ENGINE):
                self._unread.append((sender, body[1:]))
            else:
                key, value = marshal.loads(body[1:])
                self.entries[key] = value
                self.on_entry(sender, key)
            self._wake()
        self.failure = self.failure or (
            f"the connection to the job's hub at {self._connection.hub_address} is lost. Its host "
            f"is down, or the link was dead for longer than {settings.LINK_TIMEOUT}."
        )
        self._wake()

    def _wake(self) -> None:
        with self._news:
            self._news.notify_all()

    def check(self) -> None:
        if self.failure:
            raise HorovodInternalError(self.failure)

    def publish(self, key: str, value: Any) -> None:
        self._connection.send(_ENTRY + marshal.dumps((key, value), 2))

    def wait_for(self, condition: Callable[[], object], timeout: float) -> bool:
        with self._news:
            return bool(self._news.wait_for(lambda: self.failure or condition(), timeout))

    def post(self, message: bytes) -> None:
        self._connection.send(_ENGINE + message)

    def flush(self) -> None:
        """The hub takes whatever is sent, so no rank is ever in the way."""

    def read(self) -> list[tuple[int, bytes]]:
        if not self._unread:
            self.check()
        messages = [self._unread.popleft() for _ in range(len(self._unread))]
        self._position += len(messages)
        return messages

    def position(self) -> int:
        return self._position

    def wait(self, position: int, timeout: float, background: bool) -> None:
        def has_news() -> object:
            nudged = background and self._nudged.is_set()
            return self._unread or self._position != position or nudged

        self.wait_for(has_news, timeout)
        if background:
            self._nudged.clear()

    def doze(self, timeout: float) -> None:
        self._nudged.wait(timeout)
        self._nudged.clear()

    def nudge(self) -> None:
        if not self._nudged.is_set():
            self._nudged.set()
            self._wake()

    def is_gone(self, rank: int) -> bool:
        return rank in self.gone

    def close(self, reason: str = "Horovod has been shut down.") -> None:
        self.failure = self.failure or reason
        self._connection.hang_up()
        self._thread.join(CLOSING_SECONDS)
        self._connection.close()
        self._thread.join()
