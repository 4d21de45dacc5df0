"""The variables that a rank starts with."""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hvdbind.bootstrap import launch, settings
from hvdbind.bootstrap.host import addresses
from hvdbind.control.daemon import CoordinatorProcess
from hvdbind.runner import torch_variables

STARTUP_FOLDER = os.path.join(os.path.dirname(__file__), "startup")
THREAD_LIMITS = ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")

# An outer launcher's, which would make it look like the innermost, or tie us to its job.
_OUTER = (
    *("HOROVOD_ELASTIC", "HOROVOD_RANK", "HOROVOD_SIZE"),
    *(launch.JOB, launch.AGENT, launch.COORDINATOR, launch.WORKER, launch.GENERATION),
)
_OF_THIS_HOST = re.compile(
    r"SSH_.*|XDG_(RUNTIME|SESSION)_.*|HOSTNAME|DISPLAY|BASH_FUNC_.*|OLDPWD|_"
)


def inherited(base: Mapping[str, str]) -> dict[str, str]:
    outer = _OUTER + torch_variables.OF_ONE_LAUNCH * (launch.RUN_ID in base)
    return {"PYTHONUNBUFFERED": "1", **{k: v for k, v in base.items() if k not in outer}}


def with_startup(base: Mapping[str, str]) -> dict[str, str]:
    """An environment in which Python starts with the hook of --as-torch."""
    folders = base["PYTHONPATH"].split(os.pathsep) if base.get("PYTHONPATH") else []
    others = [folder for folder in folders if folder != STARTUP_FOLDER]
    return {**base, "PYTHONPATH": os.pathsep.join([STARTUP_FOLDER, *others])}


def for_other_hosts(base: Mapping[str, str]) -> dict[str, str]:
    variables = {k: v for k, v in inherited(base).items() if not _OF_THIS_HOST.fullmatch(k)}
    if "LSB_JOBID" in base:  # LSF has set it, to the cards that it gave us on this host
        variables.pop("CUDA_VISIBLE_DEVICES", None)
    return variables


def for_a_cluster(base: Mapping[str, str]) -> dict[str, str]:
    """Its workers have an environment of their own, and get only our settings from the driver's."""
    chosen = ("HOROVOD_", "HVDBIND_", "NCCL_SOCKET_IFNAME", "PYTHONUNBUFFERED")
    return {name: value for name, value in inherited(base).items() if name.startswith(chosen)}


def thread_limits(
    base: Mapping[str, str], cores: int, under_quota: bool, ranks: int
) -> dict[str, str]:
    """Divides a host's cores among its ranks, unless the user has."""
    if (ranks == 1 and not under_quota) or THREAD_LIMITS[0] in base:
        return {}
    return {name: base.get(name, str(max(1, cores // ranks))) for name in THREAD_LIMITS}


# What ranks need in order to meet, whoever starts them: their places, and the job's secrets.


class Landing(NamedTuple):
    """Where a cluster has put a worker."""

    host: str  # equal for the workers that can share memory
    hostname: str
    gpus: list[str]  # that the cluster has given it
    interface: str = ""  # the one that the cluster itself uses, if that is known


def new_job() -> dict[str, str]:
    return {launch.JOB: secrets.token_hex(16)}


def needs_coordinator(hosts: Sequence[str], environment: Mapping[str, str]) -> bool:
    return len(set(hosts)) > 1 or environment.get(settings.ENGINE) == "gloo"


def start_coordinator(environment: Mapping[str, str], all_here: bool) -> CoordinatorProcess:
    listening = addresses(settings.interfaces(environment), all_here)
    return CoordinatorProcess(listening, settings.link_seconds(environment))


def rank_order(landings: Sequence[Landing]) -> list[int]:
    """The workers' indices, with those of one host together."""
    hosts = list(dict.fromkeys(landing.host for landing in landings))
    return sorted(range(len(landings)), key=lambda index: hosts.index(landings[index].host))


def visible_gpus(own: Landing, landings: Sequence[Landing]) -> list[str]:
    """All those of its host's ranks, in order of rank, so that `local_rank()` finds its own."""
    gpus = (gpu for other in landings if other.host == own.host for gpu in other.gpus)
    return list(dict.fromkeys(gpus)) if own.gpus else []


def landing_variables(own: Landing, landings: Sequence[Landing]) -> dict[str, str]:
    variables = {
        "HOROVOD_HOSTNAME": own.hostname,
        settings.INTERFACE: own.interface,
        "CUDA_VISIBLE_DEVICES": ",".join(visible_gpus(own, landings)),
    }
    return {name: value for name, value in variables.items() if value}
