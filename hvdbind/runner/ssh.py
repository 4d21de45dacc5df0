"""hvdrun's back end: one agent for each host, started directly here and through ssh elsewhere."""

from __future__ import annotations

import math
import os
import shlex
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress

from hvdbind.bootstrap import settings
from hvdbind.runner import environment, signals
from hvdbind.runner.backend import AgentClient, Program, agent_command, readable
from hvdbind.runner.hosts import HERE
from hvdbind.runner.plan import Plan


class _HostAgent(AgentClient):
    def __init__(self, name: str, plan: Plan) -> None:
        self.command = agent_command()
        if name == HERE:
            program = Program(plan.command, {}, os.getcwd(), os.dup(0))
        else:
            self.command = [*_ssh(plan), "--", name, f"exec {shlex.join(self.command)}"]
            variables = environment.for_other_hosts(plan.environment)
            program = Program(plan.command, variables, os.getcwd())
        with signals.blocked():  # ssh keeps the mask, and so outlives a signal to every process
            self._process = subprocess.Popen(
                self.command,
                bufsize=0,
                env=environment.inherited(plan.environment),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[program.stdin] * (name == HERE),
                start_new_session=True,
            )
        if name == HERE:
            os.close(program.stdin)
        assert self._process.stdin and self._process.stdout
        super().__init__(name, program, self._process.stdin, self._process.stdout)
        self.started = time.monotonic()

    def __str__(self) -> str:
        return shlex.join(self.command)

    def fail(self, cause: str) -> None:
        advice = (
            "\nEach host must take `ssh HOST` with no password (see -p and -i), and have Python "
            "and hvdbind at the same paths."
        )
        super().fail(cause if self.cores else cause + advice)

    def reap(self, deadline: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, deadline - time.monotonic()) if self.cores else 0)
        if self.name != HERE or not self.cores:  # our own agent may still be ending its ranks
            self._process.kill()
            self._process.wait()


class Ssh:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._agents: dict[str, _HostAgent] = {}

    def connect(self, host: str) -> AgentClient:
        if host not in self._agents or self._agents[host].problem:
            self._agents[host] = _HostAgent(host, self._plan)
        return self._agents[host]

    def wait(self, agents: Sequence[_HostAgent], seconds: float) -> list[AgentClient]:
        ready, limit = readable(agents, seconds), self._plan.start_timeout
        for agent in agents:
            if not (agent.cores or agent in ready) and time.monotonic() - agent.started > limit:
                agent.fail(f"no answer in {limit:g} s, which is --start-timeout.")
        return ready


def _ssh(plan: Plan) -> list[str]:
    options = {
        "BatchMode": "yes",
        "StrictHostKeyChecking": "accept-new",
        "ServerAliveInterval": math.ceil(settings.link_seconds(plan.environment) / 3),
        "ServerAliveCountMax": 2,
    }
    return ["ssh", "-T", *plan.ssh_options, *(f"-o{key}={value}" for key, value in options.items())]
