"""Runs one host's ranks for the launcher, which starts it directly or through ssh.

Orders come in and events go out as lines of JSON, so no shell ever sees a user's text or the
secret. The input ends when the launcher is done, is killed or is cut off. Either way nothing of
the job is left here. The agent never waits to write, so it can always take an order.

Each rank leads a process group, so that its children end with it. A descendant that leaves the
group becomes the agent's own child once its parent ends, and is killed as such. If the agent
itself is killed, the kernel ends the ranks: see `signals.py`.

This module and those that it imports use only the standard library: see `start_agent.py`.
"""

from __future__ import annotations

import base64
import ctypes
import io
import json
import os
import resource
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from hvdbind.bootstrap.host import fill_standard_descriptors, is_under_quota, usable_cores
from hvdbind.bootstrap.launch import AGENT
from hvdbind.runner import store_site
from hvdbind.runner.agent_server import AgentServer
from hvdbind.runner.output import Outbox
from hvdbind.runner.signals import ECHO_SECONDS, ENDING, PASSED_ON, LateLifeline, Lifeline

# One rank as its agent sees it: a process group, and the program in it that called `init()`.
#
# The group's leader is the launched command, which may be the program or a script that runs it. The
# leader is not reaped before its group is killed: until then its id cannot go to another process.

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


# The agent.

POLL_SECONDS = 0.02
REAP_SECONDS = 10
READ_BYTES = 1 << 20  # all that a pipe can hold
PR_SET_CHILD_SUBREAPER = 36
ENOUGH_DESCRIPTORS = 1 << 16  # the agent holds three for each rank
MARK = "hvdbind:"  # sets our lines apart from whatever a login script prints


def children() -> list[int]:
    return [process.pid for process in processes() if process.parent == os.getpid()]


def kill_strays() -> None:
    while strays := children():
        for pid in strays:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def ssh_address() -> str:
    """The address at which ssh has reached this host, if it is of use to others."""
    address = "".join(os.environ.get("SSH_CONNECTION", "").split()[2:3])
    return address if store_site.is_outward(address) else ""


class Agent:
    """The public methods after `serve` are the orders."""

    def __init__(self) -> None:
        self._events = Outbox(io.FileIO(1, "wb", closefd=False))
        self._server = AgentServer(self._on_entry)
        self._ranks: dict[int, RankProcess] = {}  # those that are not reaped
        self._running: set[int] = set()
        self._orders = bytearray()
        self._reaped = time.monotonic()
        self._reservations = ExitStack()

    def serve(self) -> None:
        with self._server, self._reservations:
            try:
                self._emit("ready", usable_cores(), is_under_quota(), ssh_address())
                while True:
                    self._step()
            finally:
                for rank in self._ranks.values():
                    rank.signal_group(signal.SIGKILL)
                kill_strays()

    def _step(self) -> None:
        # Ranks that write faster than the launcher reads have to wait.
        has_orders = self._relay([] if self._events.is_full() else self._ranks, POLL_SECONDS)
        if has_orders:
            self._obey(os.read(0, READ_BYTES))
        for worker in list(self._running):
            if (status := self._ranks[worker].status()) is not None:
                self._report(worker, status)
        if time.monotonic() - self._reaped > REAP_SECONDS:
            self._reap_strays()

    def _relay(self, workers: Collection[int], seconds: float) -> bool:
        """Passes on what they have written. Returns whether there are orders to read."""
        streams = {
            pipe.fileno(): (worker, stream)
            for worker in workers
            for stream, pipe in self._ranks[worker].pipes.items()
        }
        poller = select.poll()
        for fd in (0, *streams):
            poller.register(fd, select.POLLIN)
        ready = [fd for fd, _ in poller.poll(seconds * 1000)]
        for fd in filter(None, ready):
            worker, stream = streams[fd]
            if data := os.read(fd, READ_BYTES):
                self._emit("output", worker, stream, data.decode("latin-1"))
            else:
                self._ranks[worker].pipes.pop(stream).close()
        return 0 in ready

    def _emit(self, *event: Any) -> None:
        self._events.put(f"\n{MARK}{json.dumps(event)}\n".encode())

    def _on_entry(self, pid: int, worker: int, event: str, detail: Any) -> None:
        if rank := self._ranks.get(worker):
            rank.note_program(pid)
        self._emit("entry", worker, event, detail)

    def _report(self, worker: int, status: int) -> None:
        self._running.remove(worker)
        self._relay([worker], 0)  # so that all it wrote comes before its end
        if status:
            self.release(worker)
        outcome = self._server.outcomes.pop(worker, None)
        self._emit("exited", worker, status, outcome and base64.b64encode(outcome).decode())

    def _reap_strays(self) -> None:
        self._reaped = time.monotonic()
        for pid in set(children()).difference(rank.pid for rank in self._ranks.values()):
            os.waitpid(pid, os.WNOHANG)

    def _obey(self, data: bytes) -> None:
        if not data:
            self.quit()
        self._orders += data
        if b"\n" in data:
            *lines, self._orders = self._orders.split(b"\n")
            for order, *arguments in map(json.loads, lines):
                getattr(self, order)(*arguments)

    def put(self, name: str, content: str) -> None:
        self._server.files[name] = base64.b64decode(content)

    def reserve_store(self, peer: str, interfaces: list[str]) -> None:
        self._emit("site", *self._reservations.enter_context(store_site.reserved(peer, interfaces)))

    def start(
        self, worker: int, command: list[str], variables: dict[str, str], cwd: str, stdin: int
    ) -> None:
        variables = {**variables, AGENT: self._server.address}
        if not os.path.isdir(cwd):
            problem = (
                f"hvdrun: this host has no folder {cwd!a}, so the rank runs in {os.getcwd()!a}.\n"
            )
            self._emit("output", worker, 2, problem)
            cwd = os.curdir
        try:
            self._ranks[worker] = RankProcess(command, variables, cwd, stdin)
        except OSError as error:
            self._emit("output", worker, 2, f"Cannot run {command[0]!a}: {error.strerror}\n")
            self._emit("exited", worker, 127, None)
        else:
            self._running.add(worker)

    def signal(self, worker: int, number: int) -> None:
        if rank := self._ranks.get(worker):
            rank.signal_group(number)

    def pass_on(self, number: int) -> None:
        for worker in self._running:
            self._ranks[worker].pass_on(number)

    def release(self, worker: int) -> None:
        """Kills what is left of a rank that has ended, and frees its descriptors."""
        if rank := self._ranks.pop(worker, None):
            rank.reap()
            for pipe in rank.pipes.values():
                pipe.close()

    def quit(self) -> None:
        sys.exit()


def main(ignored: Collection[int]) -> None:
    fill_standard_descriptors()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, ENOUGH_DESCRIPTORS)), hard))
    # A scheduler may signal every process, and the ranks need their agent while they save. Unlike
    # SIG_IGN, a handler that does nothing is not inherited by them.
    for number in PASSED_ON:
        signal.signal(number, signal.SIG_IGN if number in ignored else lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    Agent().serve()
