"""Finds room for a fixed job's actors, starts them, and tells each its place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from hvdbind.bootstrap.placement import rank_variables
from hvdbind.ray.utils import map_blocking
from hvdbind.ray.worker import BaseHorovodWorker
from hvdbind.runner.environment import landing_variables, rank_order


def create_placement_group(
    resources_per_bundle: Mapping[str, float], num_bundles: int, pg_timeout: float, pg_strategy: str
) -> tuple[Any, list[dict[str, float]]]:
    """Returns a group that is ready, and its bundles. Raises TimeoutError if Ray finds no room."""
    bundles = [dict(resources_per_bundle) for _ in range(num_bundles)]
    group = ray.util.placement_group(bundles, pg_strategy)
    if not group.wait(pg_timeout):
        ray.util.remove_placement_group(group)
        where = ", each on a host of its own" * (pg_strategy == "STRICT_SPREAD")
        raise TimeoutError(
            f"Ray found no room in {pg_timeout:g} s for {num_bundles} x {resources_per_bundle}"
            f"{where}. It has {ray.available_resources()} free. Ask for less, add nodes, or raise "
            "placement_group_timeout_s."
        )
    return group, bundles


class BaseStrategy:
    """Places workers in the bundles of a placement group, which it makes unless it is given one."""

    def __init__(
        self, settings: Any, bundles: int, workers_per_bundle: int, spread: str,
        cpus: float, gpus: float, placement_group: Any = None,
    ) -> None:  # fmt: skip
        self.num_workers = bundles * workers_per_bundle
        self.settings, self.placement_group = settings, placement_group
        self.cpus_per_worker, self.gpus_per_worker = cpus, gpus
        self.workers: list[Any] = []  # in order of rank
        self.hosts: list[str] = []  # equal for the workers that can share memory
        self._bundles, self._workers_per_bundle, self._spread = bundles, workers_per_bundle, spread
        self._owns_group = False

    @classmethod
    def get_node_workers(cls, workers: Sequence[Any]) -> list[Any]:
        """Returns one of the workers on each node."""
        nodes = map_blocking(lambda worker: worker.node_id.remote(), workers)
        return list(dict(zip(nodes, workers)).values())

    def create_workers(
        self, variables: Mapping[str, str] | None = None
    ) -> tuple[list[Any], list[Any]]:
        """Returns the workers in order of rank, and one of them for each node.

        The `variables` are set before a worker's process starts, and so before any library loads.
        Raises TimeoutError if there is no room, or if the workers do not start.
        """
        if not self.placement_group:
            self._reserve()
        self.workers = [
            ray.remote(BaseHorovodWorker)
            .options(
                num_cpus=self.cpus_per_worker,
                num_gpus=self.gpus_per_worker,
                runtime_env={"env_vars": dict(variables or {})},
                scheduling_strategy=PlacementGroupSchedulingStrategy(
                    self.placement_group, bundle if self._owns_group else -1
                ),
            )
            .remote()
            for bundle in range(self._bundles)
            for _ in range(self._workers_per_bundle)
        ]
        self._assign_places(variables or {})
        return self.workers, self.get_node_workers(self.workers)

    def _reserve(self) -> None:
        each = {"CPU": self.cpus_per_worker, "GPU": self.gpus_per_worker}
        bundle = {kind: count * self._workers_per_bundle for kind, count in each.items() if count}
        seconds = self.settings.placement_group_timeout_s
        self.placement_group, _ = create_placement_group(
            bundle, self._bundles, seconds, self._spread
        )
        self._owns_group = True

    def _assign_places(self, chosen: Mapping[str, str]) -> None:
        asked, seconds = [w.landing.remote() for w in self.workers], self.settings.timeout_s
        if late := ray.wait(asked, num_returns=len(asked), timeout=seconds)[1]:
            raise TimeoutError(
                f"{len(late)} of {len(asked)} workers did not start in {seconds:g} s. "
                "Check that their placement group has room, or raise timeout_s."
            )
        landings = ray.get(asked)
        order = rank_order(landings)
        self.workers, landings = [self.workers[i] for i in order], [landings[i] for i in order]
        self.hosts = [landing.host for landing in landings]
        for worker, own, place in zip(self.workers, landings, rank_variables(self.hosts)):
            found = landing_variables(own, landings)
            worker.update_env_vars.remote({**place, **found, **chosen})

    def shutdown(self) -> None:
        """Ends the workers, and gives back a placement group that it has made."""
        for worker in self.workers:
            ray.kill(worker)
        self.workers = []
        if self._owns_group:
            ray.util.remove_placement_group(self.placement_group)
            self.placement_group, self._owns_group = None, False


class ColocatedStrategy(BaseStrategy):
    """Puts the same number of workers on each of `num_hosts` hosts."""

    def __init__(
        self, *, settings: Any, num_hosts: int, num_workers_per_host: int, use_gpu: bool,
        cpus_per_worker: float, gpus_per_worker: float | None,
    ) -> None:  # fmt: skip
        gpus = (gpus_per_worker or 1) if use_gpu else 0
        layout = num_hosts, num_workers_per_host, "STRICT_SPREAD"
        super().__init__(settings, *layout, cpus_per_worker, gpus)


class PGStrategy(BaseStrategy):
    """Packs the workers onto few hosts, in the given placement group or else in the caller's."""

    def __init__(
        self, *, settings: Any, num_workers: int, use_gpu: bool, cpus_per_worker: float,
        gpus_per_worker: float | None, placement_group: Any = None,
        force_create_placement_group: bool = False,
    ) -> None:  # fmt: skip
        gpus = (gpus_per_worker or 1) if use_gpu else 0
        group = placement_group or ray.util.get_current_placement_group()
        group = None if force_create_placement_group else group
        super().__init__(settings, num_workers, 1, "PACK", cpus_per_worker, gpus, group)
