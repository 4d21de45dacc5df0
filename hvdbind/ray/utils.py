"""Choosing the network interfaces of a job on Ray. Ray Train calls these by Horovod's names."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import ray

from hvdbind.bootstrap import settings as job_settings
from hvdbind.runner.hosts import own_addresses


def on_node(address: str) -> dict[str, float]:
    """The resources that place a task there: a sliver of the one that stands for that node."""
    return {f"node:{address}": 0.001}


def own_interface(_: object = None) -> str:
    """The name of the one that Ray uses on this node, or nothing if that is not known."""
    return own_addresses().get(ray.util.get_node_ip_address(), "")


def detect_nics(
    settings: Any, all_host_names: Sequence[str], node_workers: Sequence[Any] | None = None
) -> list[str]:
    """Returns `settings.nics` if given, and else the interfaces that Ray uses on the hosts.

    `node_workers` has an actor with an `execute` method on each host. Without them every node of
    the cluster that is among `all_host_names` is asked.
    """
    if chosen := names_of(settings.nics) or job_settings.interfaces():
        return chosen
    if node_workers:
        asked = [worker.execute.remote(own_interface) for worker in node_workers]
    else:
        asking = ray.remote(num_cpus=0)(own_interface)
        asked = [
            asking.options(resources=on_node(node["NodeManagerAddress"])).remote()
            for node in ray.nodes()
            if node["Alive"]
            and {node["NodeManagerHostname"], node["NodeManagerAddress"]} & set(all_host_names)
        ]
    return sorted(filter(None, set(ray.get(asked))))


def names_of(nics: Iterable[str] | None) -> list[str]:
    return nics.replace(",", " ").split() if isinstance(nics, str) else list(nics or ())


def nics_to_env_var(nics: Iterable[str] | None) -> dict[str, str]:
    """Returns the variables that make ranks use these interfaces. Each takes those that it has."""
    names = ",".join(names_of(nics))
    return {job_settings.INTERFACE: names, "NCCL_SOCKET_IFNAME": names} if names else {}
