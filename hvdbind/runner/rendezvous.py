"""What ranks need in order to meet, whoever starts them: their places, and the job's secrets."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hvdbind.bootstrap import launch, settings
from hvdbind.bootstrap.host import addresses
from hvdbind.control.daemon import CoordinatorProcess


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
