"""The signals that a launcher passes on to its ranks, and the one that follows its own death."""

from __future__ import annotations

import fcntl
import os
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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


# Has the kernel kill a process or a group when this process ends, even if it ends by SIGKILL.

FIRST_DESCRIPTOR = 10  # shell scripts reuse the lower ones


class Lifeline:
    """A pipe that signals its target when its writing end closes, which only this process holds.

    The signal is sent as long as any process has the reading end, so a child must inherit it.
    """

    def __init__(self) -> None:
        reading, self._writing = os.pipe()
        self.descriptor = fcntl.fcntl(reading, fcntl.F_DUPFD_CLOEXEC, FIRST_DESCRIPTOR)
        os.close(reading)
        fcntl.fcntl(self.descriptor, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_ASYNC)

    def tie(self, target: int) -> None:
        """`target` is a process id or, as for `os.kill`, that of a group with a minus sign."""
        with suppress(ProcessLookupError):
            fcntl.fcntl(self.descriptor, fcntl.F_SETOWN, target)

    def settle(self) -> None:
        """Frees a descriptor, after which the target cannot change."""
        os.close(self.descriptor)
        self.descriptor = -1

    def close(self) -> None:
        """Kills what is left of the target."""
        os.close(self._writing)
        if self.descriptor >= 0:
            self.settle()


class LateLifeline(Lifeline):
    """For a target that has inherited no lifeline. A `cat` holds the reading end in its place."""

    def __init__(self, target: int) -> None:
        super().__init__()
        try:
            self._holder = subprocess.Popen(
                ["cat"], stdin=self.descriptor, stdout=subprocess.DEVNULL, start_new_session=True
            )
        except OSError:
            super().close()
            raise
        self.tie(target)
        self.settle()

    def untie(self) -> None:
        """Makes `close` spare the target."""
        self._holder.kill()
        self._holder.wait()

    def close(self) -> None:
        super().close()
        self.untie()
