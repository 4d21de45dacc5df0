"""Finds room for the actors, and gives each its place from where it landed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from hvdbind.contract import settings
from hvdbind.contract.placement import rank_variables
from hvdbind.ray.worker import BaseHorovodWorker, Landing


class Demand(NamedTuple):
    bundles: int
    workers_per_bundle: int
    strategy: str
    cpus: float  # for each worker
    gpus: float

    def reserve(self, seconds: float) -> Any:
        each = {"CPU": self.cpus, "GPU": self.gpus}
        bundle = {name: amount * self.workers_per_bundle for name, amount in each.items() if amount}
        group = ray.util.placement_group([bundle] * self.bundles, self.strategy)
        if not group.wait(seconds):
            ray.util.remove_placement_group(group)
            where = ", each on a host of its own" * (self.strategy == "STRICT_SPREAD")
            raise TimeoutError(
                f"Ray found no room in {seconds:g} s for {self.bundles} x {bundle}{where}. It has "
                f"{ray.available_resources()} free. Ask for less, add nodes, or raise "
                "placement_group_timeout_s."
            )
        return group

    def hire(self, group: Any, is_ours: bool, variables: Mapping[str, str]) -> list[Any]:
        """The `variables` are set before the process starts, and so before any library loads."""
        actor = ray.remote(BaseHorovodWorker)
        return [
            actor.options(
                num_cpus=self.cpus,
                num_gpus=self.gpus,
                runtime_env={"env_vars": dict(variables)},
                scheduling_strategy=PlacementGroupSchedulingStrategy(
                    group, bundle if is_ours else -1
                ),
            ).remote()
            for bundle in range(self.bundles)
            for _ in range(self.workers_per_bundle)
        ]


def rank_order(landings: Sequence[Landing]) -> list[int]:
    """The actors' indices, with those of one host together."""
    hosts = list(dict.fromkeys(landing.host for landing in landings))
    return sorted(range(len(landings)), key=lambda index: hosts.index(landings[index].host))


def place_variables(landings: Sequence[Landing]) -> list[dict[str, str]]:
    """`landings` is in order of rank. A rank sees all the GPUs of its host's ranks, in their
    order, so that `set_device(local_rank())` finds its own."""
    places = rank_variables([landing.host for landing in landings])
    for own, variables in zip(landings, places):
        variables["HOROVOD_HOSTNAME"] = own.hostname
        if own.interface:
            variables[settings.INTERFACE] = own.interface
        if own.gpus:
            gpus = (gpu for other in landings if other.host == own.host for gpu in other.gpus)
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(dict.fromkeys(gpus))
    return places
