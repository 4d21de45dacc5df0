"""Runs one host's ranks for the launcher. A script, by itself, started directly or through ssh.

Orders come in and events go out as lines of JSON, so no shell ever sees a user's text or the
secret. The input ends when the launcher is done, is killed or is cut off. Either way nothing of
the job is left here.

Each rank leads a process group, so that its children end with it. No rank is reaped before its
group is killed: until then its id cannot go to another process. A descendant that leaves the group
becomes the agent's own child once its parent ends, and is killed as such.
"""

from __future__ import annotations

import base64
import ctypes
import json
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

POLL_SECONDS = 0.02
REAP_SECONDS = 10
PR_SET_CHILD_SUBREAPER = 36
MARK = "hvdbind:"  # sets our lines apart from whatever a login script prints


def emit(*event: Any) -> None:
    print(f"\n{MARK}{json.dumps(event)}", flush=True)


def children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # it has just ended
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found


def kill_strays() -> None:
    while strays := children():
        for pid in strays:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


class Agent:
    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self._folder = folder
        self._cleanup = cleanup
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._running: set[int] = set()
        self._selector = selectors.PollSelector()
        self._selector.register(sys.stdin, selectors.EVENT_READ)
        self._orders = bytearray()
        self._ledger = cleanup.enter_context((folder / "ledger").open("a+b"))
        self._unread = b""
        self._reaped = time.monotonic()

    def serve(self) -> None:
        emit("ready", len(os.sched_getaffinity(0)))
        while True:
            ended = self._newly_ended()  # first, so that all they wrote is relayed before their end
            for key, _ in self._selector.select(0 if ended else POLL_SECONDS):
                data = os.read(key.fd, 1 << 20)
                if not key.data:
                    self._obey(data)
                elif data:
                    emit("output", *key.data, data.decode("latin-1"))
                else:
                    self._selector.unregister(key.fileobj)
            *entries, self._unread = (self._unread + self._ledger.read()).split(b"\n")
            for entry in entries:
                emit("entry", *json.loads(entry))
            for worker, status in ended.items():
                self._report(worker, status)
            if time.monotonic() - self._reaped > REAP_SECONDS:
                self._reap_strays()

    def _reap_strays(self) -> None:
        self._reaped = time.monotonic()
        for pid in set(children()).difference(rank.pid for rank in self._processes.values()):
            os.waitpid(pid, os.WNOHANG)

    def _obey(self, data: bytes) -> None:
        if not data:
            sys.exit()
        self._orders += data
        if b"\n" in data:
            *lines, self._orders = self._orders.split(b"\n")
            for order, *arguments in map(json.loads, lines):
                getattr(self, order)(*arguments)

    def put(self, name: str, content: str) -> None:
        draft = self._folder / "draft"
        draft.write_bytes(base64.b64decode(content))
        draft.replace(self._folder / name)

    def start(
        self, worker: int, command: list[str], variables: dict[str, str], cwd: str, stdin: int
    ) -> None:
        try:
            process = subprocess.Popen(
                command,
                env={**os.environ, **variables, "HVDBIND_JOB_FOLDER": str(self._folder)},
                cwd=cwd if os.path.isdir(cwd) else None,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except OSError as error:
            emit("output", worker, 2, f"Cannot run {command[0]!a}: {error.strerror}\n")
            emit("exited", worker, 127, None)
            return
        self._processes[worker] = self._cleanup.enter_context(process)
        self._cleanup.callback(self.signal, worker, signal.SIGKILL)
        self._running.add(worker)
        for stream, pipe in [(1, process.stdout), (2, process.stderr)]:
            assert pipe
            self._selector.register(pipe, selectors.EVENT_READ, (worker, stream))

    def signal(self, worker: int, number: int) -> None:
        with suppress(ProcessLookupError, KeyError):
            os.killpg(self._processes[worker].pid, number)

    def _newly_ended(self) -> dict[int, int]:
        peeking, statuses = os.WEXITED | os.WNOHANG | os.WNOWAIT, {}
        for worker in self._running:
            if end := os.waitid(os.P_PID, self._processes[worker].pid, peeking):
                statuses[worker] = end.si_status * (1 if end.si_code == os.CLD_EXITED else -1)
        return statuses

    def _report(self, worker: int, status: int) -> None:
        self._running.remove(worker)
        if status:
            self.signal(worker, signal.SIGKILL)
        path = self._folder / f"outcome.{worker}"
        outcome = base64.b64encode(path.read_bytes()).decode() if path.exists() else None
        emit("exited", worker, status, outcome)


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with ExitStack() as cleanup, suppress(BrokenPipeError):
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="hvdbind-"))
        cleanup.callback(kill_strays)
        Agent(Path(folder), cleanup).serve()
