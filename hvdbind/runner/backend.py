"""The seam between the driver of a job and whatever starts its processes: ssh, Ray or Spark."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol


class Agent(ABC):
    """The driver's handle on the workers of one host, or on some of them. No method may wait."""

    def __init__(self, name: str) -> None:
        self.name = name  # the host's
        self.cores: int | None = None  # known once the agent is ready
        self.under_quota = False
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
        """Each is "ready", "output", "entry" or "exited", with details as in agent.py."""

    @abstractmethod
    def dismiss(self) -> None:
        """The agent then ends all that it has started."""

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
