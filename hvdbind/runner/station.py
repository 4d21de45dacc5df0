"""The launcher's end of one host's agent."""

from __future__ import annotations

import base64
import json
import math
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from hvdbind.contract import settings
from hvdbind.runner import agent, environment
from hvdbind.runner.hosts import HERE
from hvdbind.runner.plan import Plan


class Station:
    def __init__(self, name: str, plan: Plan) -> None:
        self.name = name
        self.cores: int | None = None  # known once the agent is ready
        self.problem: str | None = None
        self.command = [sys.executable, "-I", "-S", agent.__file__]
        self.variables: dict[str, str] = {}  # that the agent does not inherit
        self.stdin = os.dup(0) if name == HERE else subprocess.DEVNULL  # for rank 0
        if name != HERE:
            self.command = [*_ssh(plan), "--", name, shlex.join(self.command)]
            self.variables = environment.for_other_hosts(plan.environment)
        self._process = subprocess.Popen(
            self.command,
            env=environment.inherited(plan.environment),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[self.stdin] * (name == HERE),
            start_new_session=True,
        )
        if name == HERE:
            os.close(self.stdin)
        self._timeout = plan.start_timeout
        self._started = time.monotonic()
        self._unread = bytearray()
        self._noise: list[str] = []  # what ssh and the shell have said since the last event

    def fileno(self) -> int:
        assert self._process.stdout
        return self._process.stdout.fileno()

    def order(self, *order: Any) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):  # `events` tells of an agent that is gone
            self._process.stdin.write(json.dumps(order).encode() + b"\n")
            self._process.stdin.flush()

    def put(self, name: str, content: bytes) -> None:
        self.order("put", name, base64.b64encode(content).decode())

    def events(self) -> Iterator[list[Any]]:
        data = os.read(self.fileno(), 1 << 20)
        self._unread += data or b"\n"
        if b"\n" in data or not data:
            *lines, self._unread = self._unread.split(b"\n")
            for line in (line.decode(errors="replace").strip() for line in lines):
                if line.startswith(agent.MARK):
                    self._noise.clear()
                    yield json.loads(line.removeprefix(agent.MARK))
                elif line:
                    self._noise.append(line)
        if not data:
            self._fail(" ".join(self._noise[-3:]) or "it has closed.")

    def check_start(self) -> None:
        if self.cores is None and time.monotonic() - self._started > self._timeout:
            self._fail(f"no answer in {self._timeout:g} s, which is --start-timeout.")

    def _fail(self, cause: str) -> None:
        if self.cores:
            self.problem = f"lost the connection to {self.name}: {cause}"
        else:
            self.problem = (
                f"cannot start ranks on {self.name}: {cause}\nEach host must take `ssh HOST` with "
                "no password (see -p and -i), and have Python and hvdbind at the same paths."
            )

    def dismiss(self) -> None:
        """The agent then ends all that it has started."""
        for pipe in (self._process.stdin, self._process.stdout):
            assert pipe
            with suppress(OSError):
                pipe.close()

    def reap(self, deadline: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, deadline - time.monotonic()) if self.cores else 0)
        self._process.terminate()  # an agent takes this, too, as the sign to clean up


def _ssh(plan: Plan) -> list[str]:
    options = {
        "BatchMode": "yes",
        "StrictHostKeyChecking": "accept-new",
        "ServerAliveInterval": math.ceil(settings.link_seconds(plan.environment) / 3),
        "ServerAliveCountMax": 2,
    }
    return ["ssh", "-T", *plan.ssh_options, *(f"-o{key}={value}" for key, value in options.items())]
