"""`horovod.ray.elastic_v2`, whose discoveries have other names for their arguments."""

from __future__ import annotations

from hvdbind.ray import elastic


class RayHostDiscovery(elastic.RayHostDiscovery):
    def __init__(
        self, use_gpu: bool = False, cpus_per_worker: float = 1, gpus_per_worker: float = 1
    ) -> None:
        super().__init__(use_gpu, cpus_per_worker, gpus_per_worker)


class TestDiscovery(elastic.TestDiscovery):
    def __init__(
        self, min_hosts: int, max_hosts: int, change_frequency_s: float, use_gpu: bool = False,
        cpus_per_worker: float = 1, gpus_per_worker: float = 1, verbose: bool = True,
    ) -> None:  # fmt: skip
        slot = use_gpu, cpus_per_worker, gpus_per_worker
        super().__init__(min_hosts, max_hosts, change_frequency_s, *slot, verbose)
