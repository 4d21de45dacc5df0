"""The signals that a launcher passes on to its ranks."""

from __future__ import annotations

import signal
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
PASSED_ON = (*ENDING, signal.SIGUSR1, signal.SIGUSR2)
# A scheduler and a wrapper script may both deliver what is really one request to end.
ECHO_SECONDS = 1.0


def ignored() -> list[int]:
    """As under nohup. These stay ignored, by the ranks too."""
    return [number for number in PASSED_ON if signal.getsignal(number) == signal.SIG_IGN]


@contextmanager
def blocked() -> Iterator[None]:
    """A process that is started meanwhile inherits the mask."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class Signals:
    """Notes the signals that arrive during a job, for its main loop to act on.

    The caller's own handlers still run: at once for SIGUSR1 and SIGUSR2, and after the job for a
    signal that ends it. Ctrl-Z is noted as SIGTSTP, unless the caller has a handler for it. Python
    lets only the main thread catch signals, so elsewhere none is noted.
    """

    def __init__(self) -> None:
        self.ending: int | None = None  # the first signal that asked the job to end
        self.repeated = False  # whether another has, since
        self._ending_since = 0.0
        self._untaken: deque[int] = deque()
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Signals:
        if threading.current_thread() is threading.main_thread():
            for number in PASSED_ON:
                handler = signal.getsignal(number)
                if handler not in (signal.SIG_IGN, None):  # None is a handler outside Python
                    self._handlers[number] = handler
                    signal.signal(number, self._note)
            if signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
                self._handlers[signal.SIGTSTP] = signal.signal(signal.SIGTSTP, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self.ending:
            signal.raise_signal(self.ending)

    def take(self) -> int | None:
        """The next one to pass on."""
        return self._untaken.popleft() if self._untaken else None

    def suspend(self) -> None:
        """Stops this process as Ctrl-Z would have, and returns when it is continued."""
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number not in ENDING:
            self._untaken.append(number)
            if callable(handler := self._handlers[number]):
                handler(number, frame)
        elif self.ending is None:
            self._ending_since, self.ending = time.monotonic(), number
            self._untaken.append(number)
        elif time.monotonic() - self._ending_since > ECHO_SECONDS:
            self.repeated = True
