"""Has the kernel kill a process or a group when this process ends, even if it ends by SIGKILL."""

from __future__ import annotations

import fcntl
import os
import signal
import subprocess
from contextlib import suppress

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
