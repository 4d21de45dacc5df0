"""The seam between the driver of a job and whatever starts its processes: ssh, Ray or Spark."""

from __future__ import annotations

import base64
import json
import os
import select
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple, Protocol

from hvdbind.runner import signals, start_agent
from hvdbind.runner.agent import MARK
from hvdbind.runner.output import Outbox
from hvdbind.runner.store_site import Site


class Agent(ABC):
    """The driver's handle on the workers of one host, or on some of them. No method may wait."""

    def __init__(self, name: str) -> None:
        self.name = name  # the host's
        self.cores: int | None = None  # known once the agent is ready
        self.under_quota = False
        self.address = ""  # at which ssh has reached it
        self.site: Site | None = None  # its answer to `reserve_store`
        self.problem: str | None = None  # why the agent is lost

    @abstractmethod
    def start(self, worker: int, variables: Mapping[str, str]) -> None: ...

    @abstractmethod
    def put(self, name: str, content: bytes) -> None:
        """Gives it a file for the workers to fetch."""

    @abstractmethod
    def signal(self, worker: int, number: int) -> None:
        """To all of a worker's processes."""

    @abstractmethod
    def pass_on(self, number: int) -> None:
        """Gives every worker's program a signal that the driver has received."""

    @abstractmethod
    def release(self, worker: int) -> None:
        """Ends whatever a worker that has exited left behind."""

    @abstractmethod
    def events(self) -> Iterable[Sequence[Any]]:
        """Each is "ready", "site", "output", "entry" or "exited", with details as in agent.py."""

    @abstractmethod
    def dismiss(self) -> None:
        """The agent then ends all that it has started."""

    def reserve_store(self, peer: str, interfaces: Sequence[str]) -> None:
        """Asks where a worker of its own could open torch's store: see `store_site.py`."""
        raise NotImplementedError

    def has_orders_waiting(self) -> bool:
        """Whether some have yet to leave this process."""
        return False

    def reap(self, deadline: float) -> None:  # noqa: B027 (most have no process here)
        """The one method that waits: for a dismissed agent to end."""


class Backend(Protocol):
    def connect(self, host: str) -> Agent:
        """The agent for a new worker on that host, which may be one that it has given before."""

    def wait(self, agents: Sequence[Any], seconds: float) -> Iterable[Agent]:
        """Those of its agents that may have events."""


# The driver's end of an agent process, which takes orders and sends events as lines of JSON.


class Program(NamedTuple):
    """What an agent runs as each of its workers."""

    command: list[str]
    variables: Mapping[str, str]  # that the agent does not inherit
    cwd: str
    stdin: int = subprocess.DEVNULL  # for worker 0


def agent_command() -> list[str]:
    ignored = (str(int(number)) for number in signals.ignored())
    return [sys.executable, "-I", "-S", start_agent.__file__, *ignored]


class AgentClient(Agent):
    def __init__(self, name: str, program: Program, orders: IO[bytes], events: IO[bytes]) -> None:
        super().__init__(name)
        self._program = program
        self._orders, self._events = Outbox(orders), events
        self._unread = bytearray()
        self._noise: list[str] = []  # what ssh and the shell have said since the last event

    def fileno(self) -> int:
        return self._events.fileno()

    def _order(self, *order: Any) -> None:
        """Never waits or fails. `events` tells of an agent that is gone."""
        self._orders.put(json.dumps(order).encode() + b"\n")

    def has_orders_waiting(self) -> bool:
        return bool(self._orders.backlog)

    def start(self, worker: int, variables: Mapping[str, str]) -> None:
        command, own, cwd, stdin = self._program
        stdin = subprocess.DEVNULL if worker else stdin
        self._order("start", worker, command, {**own, **variables}, cwd, stdin)

    def put(self, name: str, content: bytes) -> None:
        self._order("put", name, base64.b64encode(content).decode())

    def reserve_store(self, peer: str, interfaces: Sequence[str]) -> None:
        self._order("reserve_store", peer, interfaces)

    def signal(self, worker: int, number: int) -> None:
        self._order("signal", worker, number)

    def pass_on(self, number: int) -> None:
        self._order("pass_on", number)

    def release(self, worker: int) -> None:
        self._order("release", worker)

    def events(self) -> Iterator[list[Any]]:
        try:
            data = os.read(self.fileno(), 1 << 20)
        except OSError as error:  # a socket's, where a pipe would just end
            data = b""
            self._noise.append(str(error))
        self._unread += data or b"\n"
        if b"\n" in data or not data:
            *lines, self._unread = self._unread.split(b"\n")
            for line in (line.decode(errors="replace").strip() for line in lines):
                if line.startswith(MARK):
                    self._noise.clear()
                    yield json.loads(line.removeprefix(MARK))
                elif line:
                    self._noise.append(line)
        if not data:
            self.fail(" ".join(self._noise[-3:]) or "it has closed.")

    def fail(self, cause: str) -> None:
        what = "lost the connection to" if self.cores else "cannot start ranks on"
        self.problem = f"{what} {self.name}: {cause}"

    def dismiss(self) -> None:
        self._order("quit")
        self._orders.close()
        self._events.close()


def readable(agents: Sequence[AgentClient], seconds: float) -> list[AgentClient]:
    poller, by_descriptor = select.poll(), {agent.fileno(): agent for agent in agents}
    for descriptor in by_descriptor:
        poller.register(descriptor, select.POLLIN)
    return [by_descriptor[descriptor] for descriptor, _ in poller.poll(seconds * 1000)]
