"""One rank as its agent sees it: a process group, and the program in it that called `init()`.

The group's leader is the launched command, which may be the program or a script that runs it. The
leader is not reaped before its group is killed: until then its id cannot go to another process.
"""

from __future__ import annotations

import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

from hvdbind.runner.lifeline import LateLifeline, Lifeline
from hvdbind.runner.signals import ECHO_SECONDS, ENDING

_BY_AN_ENDING_SIGNAL = {status for number in ENDING for status in (-number, 128 + number)}


class ProcessInfo(NamedTuple):
    pid: int
    is_alive: bool
    parent: int
    group: int
    session: int


def processes(pattern: str = "[0-9]*") -> Iterator[ProcessInfo]:
    for folder in Path("/proc").glob(pattern):
        with suppress(OSError, ValueError):  # it has just ended
            state, *ids = (folder / "stat").read_bytes().rpartition(b")")[2].split()[:4]
            yield ProcessInfo(int(folder.name), state != b"Z", *map(int, ids))


class RankProcess:
    def __init__(self, command: list[str], variables: dict[str, str], cwd: str, stdin: int) -> None:
        with ExitStack() as stack:
            self._lifeline = stack.enter_context(closing(Lifeline()))
            self._process = subprocess.Popen(
                command,
                bufsize=0,
                env={**os.environ, **variables},
                cwd=cwd,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[self._lifeline.descriptor],
                start_new_session=True,
            )
            stack.pop_all()
        self._lifeline.tie(-self._process.pid)
        self._lifeline.settle()
        self._programs_lifeline: LateLifeline | None = None
        self._lock = threading.Lock()  # programs speak to other threads than the one that reaps
        assert self._process.stdout and self._process.stderr
        self.pid = self._process.pid
        self.pipes = {1: self._process.stdout, 2: self._process.stderr}  # those still open
        self._program: int | None = None
        self._is_ending = False
        self._group_is_ending = False
        self._leader_ended: float | None = None

    def note_program(self, pid: int) -> None:
        """The first to speak is the program, and not a child that it starts later."""
        if pid != self._program and not self._live_program():
            self._program = pid
            self._tie_program()

    def _tie_program(self) -> None:
        """It may be in a group of its own, as when a script runs it under `timeout`."""
        with self._lock, suppress(OSError):  # without a lifeline the job still runs
            program = self._live_program()
            if program and program.group != self.pid and self._process.returncode is None:
                earlier = self._programs_lifeline
                self._programs_lifeline = LateLifeline(-program.group)
                if earlier:
                    earlier.untie()
                    earlier.close()

    def _live_program(self) -> ProcessInfo | None:
        found = processes(str(self._program)) if self._program else ()
        return next((p for p in found if p.is_alive and p.session == self.pid), None)

    def _group_is_alive(self) -> bool:
        return any(process.is_alive and process.group == self.pid for process in processes())

    def signal_group(self, number: int) -> None:
        program = self._live_program()
        for group in {self.pid, program.group if program else self.pid}:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(group, number)

    def pass_on(self, number: int) -> None:
        """Spares the program's children: torch raises when a DataLoader's worker is signalled."""
        program, ending = self._live_program(), number in ENDING
        if ending and not program:
            self._group_is_ending = True
            self.signal_group(number)
        else:
            # A script that runs the program must end too, or it would go on to its next command.
            for pid in {program.pid if program else self.pid, *[self.pid] * ending}:
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, number)
        if ending:
            self._is_ending = True
            self.signal_group(signal.SIGCONT)  # or a stopped rank could not act

    def status(self) -> int | None:
        """The leader's, once the rank has ended. Negative for a signal."""
        end = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if not end:
            return None
        status = end.si_status * (1 if end.si_code == os.CLD_EXITED else -1)
        return None if self._may_be_saving(status in _BY_AN_ENDING_SIGNAL) else status

    def _may_be_saving(self, signalled: bool) -> bool:
        """A script dies of a signal at once, while the program that it runs still handles it."""
        if self._is_ending:
            unknown = signalled and self._group_is_ending
            return bool(self._live_program()) or (unknown and self._group_is_alive())
        # A scheduler's signal to every process gets here before hvdrun's order does.
        self._leader_ended = self._leader_ended or time.monotonic()
        recent = time.monotonic() - self._leader_ended < ECHO_SECONDS
        return signalled and recent and bool(self._live_program() or self._group_is_alive())

    def reap(self) -> None:
        self.signal_group(signal.SIGKILL)
        with self._lock:
            for lifeline in filter(None, [self._lifeline, self._programs_lifeline]):
                lifeline.close()
            self._process.wait()
