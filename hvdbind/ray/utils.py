"""The interfaces, GPUs and variables of workers on Ray. Ray Train calls some by Horovod's names."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Callable

import ray

from hvdbind.bootstrap import settings as job_settings
from hvdbind.runner import environment
from hvdbind.runner.hosts import own_addresses


def map_blocking(fn: Callable[[Any], Any], collection: Iterable[Any]) -> list[Any]:
    """Returns the results of the remote calls that `fn` makes, one for each item."""
    return list(ray.get(list(map(fn, collection))))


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


def gpus_for(use_gpu: bool, each: float | None) -> float:
    if each is not None and bool(each) != use_gpu:
        raise ValueError(f"{each} GPUs for each worker contradicts use_gpu={use_gpu}.")
    return each or int(use_gpu)


def chosen_variables(
    cpus: float, nics: Iterable[str] | None, extra: Mapping[str, Any]
) -> dict[str, str]:
    """What every worker starts with."""
    return {
        **environment.for_a_cluster(job_settings.environment()),
        **dict.fromkeys(environment.THREAD_LIMITS, str(max(1, int(cpus)))),
        **nics_to_env_var(nics or job_settings.interfaces()),
        **{name: str(value) for name, value in extra.items()},
    }
