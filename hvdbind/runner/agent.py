"""Runs one host's ranks for the launcher, which starts it directly or through ssh.

Orders come in and events go out as lines of JSON, so no shell ever sees a user's text or the
secret. The input ends when the launcher is done, is killed or is cut off. Either way nothing of
the job is left here. The agent never waits to write, so it can always take an order.

Each rank leads a process group, so that its children end with it. A descendant that leaves the
group becomes the agent's own child once its parent ends, and is killed as such. If the agent
itself is killed, the kernel ends the ranks: see `lifeline.py`.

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
import sys
import time
from collections.abc import Collection
from typing import Any

from hvdbind.bootstrap.host import fill_standard_descriptors, is_under_quota, usable_cores
from hvdbind.bootstrap.launch import AGENT
from hvdbind.runner.agent_server import AgentServer
from hvdbind.runner.outbox import Outbox
from hvdbind.runner.rank_process import RankProcess, processes
from hvdbind.runner.signals import PASSED_ON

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


class Agent:
    """The public methods after `serve` are the orders."""

    def __init__(self) -> None:
        self._events = Outbox(io.FileIO(1, "wb", closefd=False))
        self._server = AgentServer(self._on_entry)
        self._ranks: dict[int, RankProcess] = {}  # those that are not reaped
        self._running: set[int] = set()
        self._orders = bytearray()
        self._reaped = time.monotonic()

    def serve(self) -> None:
        with self._server:
            try:
                self._emit("ready", usable_cores(), is_under_quota())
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
