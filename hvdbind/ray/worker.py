"""The actor that holds one rank."""

from __future__ import annotations

import socket
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Callable, NamedTuple, TypeVar

import ray

from hvdbind.contract import settings
from hvdbind.hub.interfaces import addresses, interfaces, this_host
from hvdbind.hub.process import HubProcess

T = TypeVar("T")


class Landing(NamedTuple):
    """Where Ray has put an actor."""

    host: str
    hostname: str
    interface: str  # the one that Ray itself uses, or nothing if that is not known
    gpus: list[str]


class BaseHorovodWorker:
    executable: Any = None

    def hostname(self) -> str:
        return socket.gethostname()

    def get_gpu_ids(self) -> list[Any]:
        return list(ray.get_gpu_ids())

    def landing(self) -> Landing:
        names = {address: name for name, address in interfaces().items()}
        interface = names.get(ray.util.get_node_ip_address(), "")
        return Landing(this_host(), self.hostname(), interface, list(map(str, self.get_gpu_ids())))

    def update_env_vars(self, env_vars: Mapping[str, Any]) -> None:
        settings.adopt({name: str(value) for name, value in env_vars.items()})

    def env_vars(self) -> dict[str, str]:
        return settings.environment()

    def turn_alias_on(self) -> None:
        sys.path.insert(0, settings.ALIAS_FOLDER)

    def start_hub(self, one_host: bool) -> dict[str, str]:
        self._hub = HubProcess(addresses(settings.interfaces(), one_host), settings.link_seconds())
        return self._hub.address.variables()

    def start_executable(
        self,
        executable_cls: type | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if executable_cls:
            self.executable = executable_cls(*executable_args or (), **executable_kwargs or {})

    def execute(self, func: Callable[[Any], T]) -> T:
        return func(self.executable)
