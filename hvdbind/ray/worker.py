"""The actor that holds one rank."""

from __future__ import annotations

import socket
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Callable, TypeVar

import ray

from hvdbind.bootstrap import settings
from hvdbind.bootstrap.host import this_host
from hvdbind.common import basics
from hvdbind.ray import ray_logger
from hvdbind.ray.utils import own_interface
from hvdbind.runner.environment import Landing, start_coordinator

T = TypeVar("T")


class BaseHorovodWorker:
    """The actor that holds one rank of a RayExecutor, and the object that `execute` passes on."""

    executable: Any = None

    def __init__(self, world_rank: int = 0, world_size: int = 1) -> None:
        self.update_env_vars({"HOROVOD_RANK": world_rank, "HOROVOD_SIZE": world_size})
        self.update_env_vars({"HOROVOD_HOSTNAME": self.hostname()})

    def node_id(self) -> str:
        """Returns Ray's id of this node."""
        return str(ray.get_runtime_context().get_node_id())

    def hostname(self) -> str:
        """Returns this host's name."""
        return socket.gethostname()

    def get_gpu_ids(self) -> list[Any]:
        """Returns the GPUs that Ray has given this actor."""
        return list(ray.get_gpu_ids())

    def landing(self) -> Landing:
        """Returns this actor's host, GPUs and interface, which decide its rank."""
        gpus = list(map(str, self.get_gpu_ids()))
        return Landing(this_host(), self.hostname(), gpus, own_interface())

    def update_env_vars(self, env_vars: Mapping[str, Any]) -> None:
        """Sets these environment variables."""
        settings.adopt({name: str(value) for name, value in env_vars.items()})

    def env_vars(self) -> dict[str, str]:
        """Returns all environment variables."""
        return settings.environment()

    def set_queue(self, queue: Any) -> None:
        """Sets where `ray_logger.log` puts its values."""
        ray_logger.configure(queue)

    def leave_job(self) -> None:
        """Ends the timeline and prints the report, since a killed actor runs no exit handler."""
        basics.shutdown()

    def turn_alias_on(self) -> None:
        """Makes `import horovod` give hvdbind here, for a driver in which it does."""
        sys.path.insert(0, settings.ALIAS_FOLDER)

    def start_coordinator(self, one_host: bool) -> dict[str, str]:
        """Starts the process through which the ranks meet, and returns the variables to find it."""
        self._coordinator = start_coordinator(settings.environment(), one_host)
        return self._coordinator.address.variables()

    def start_executable(
        self,
        executable_cls: type | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Builds the object that `execute` passes on, if there is a class for it."""
        if executable_cls:
            self.executable = executable_cls(*executable_args or (), **executable_kwargs or {})

    def execute(self, func: Callable[[Any], T]) -> T:
        """Calls `func` on the object that `start_executable` has built, and returns the result."""
        return func(self.executable)
