"""A job whose ranks are Ray actors."""

from __future__ import annotations

import secrets
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Callable, TypeVar

import ray

from hvdbind.contract import launch
from hvdbind.contract import settings as job_settings
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.ray.placement import Demand, place_variables, rank_order
from hvdbind.runner import environment

T = TypeVar("T")

EXPLAIN_SECONDS = 2.0  # for the cause of a failure to show, once one of its victims has


@dataclass
class MiniSettings:
    nics: Iterable[str] | None = None
    timeout_s: float = 30
    placement_group_timeout_s: float = 100


class RayExecutor:
    """Takes `num_workers`, or else `num_hosts` with `num_workers_per_host`.

    The arguments from `min_workers` on are for Horovod's elastic executor, which this is not.
    """

    def __init__(
        self,
        settings: MiniSettings,
        num_workers: int | None = None,
        num_hosts: int | None = None,
        num_workers_per_host: int = 1,
        cpus_per_worker: float = 1,
        use_gpu: bool = False,
        gpus_per_worker: float | None = None,
        use_current_placement_group: bool = True,
        min_workers: int | None = None,
        max_workers: int | None = None,
        reset_limit: int | None = None,
        cooldown_range: Sequence[int] | None = None,
        elastic_timeout: int = 600,
        override_discovery: bool = True,
    ) -> None:
        if min_workers or max_workers:
            raise NotImplementedError("A job on Ray has a fixed size. For an elastic one: hvdrun.")
        if bool(num_workers) == bool(num_hosts):
            raise ValueError("Give exactly one of num_workers and num_hosts.")
        if gpus_per_worker is not None and bool(gpus_per_worker) != use_gpu:
            raise ValueError(f"gpus_per_worker={gpus_per_worker} contradicts use_gpu={use_gpu}.")
        layout = (num_hosts, num_workers_per_host, "STRICT_SPREAD") if num_hosts else None
        bundles, each, strategy = layout or (num_workers or 0, 1, "PACK")
        if min(bundles, each) < 1:
            raise ValueError("The numbers of workers and hosts must be at least 1.")
        self.settings = settings
        self.num_workers = bundles * each
        self.workers: list[Any] = []  # in order of rank
        self._demand = Demand(bundles, each, strategy, cpus_per_worker, gpus_per_worker or +use_gpu)
        self._may_borrow_group = use_current_placement_group and not num_hosts
        self._own_group: Any = None

    @classmethod
    def create_settings(
        cls,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        ssh_str: str | None = None,
        placement_group_timeout_s: float = 100,
        nics: Iterable[str] | None = None,
    ) -> MiniSettings:
        """`timeout_s` is for the actors to start. The ssh arguments have no effect: none is run."""
        return MiniSettings(nics, timeout_s, placement_group_timeout_s)

    def start(
        self,
        executable_cls: type | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, Any] | None = None,
    ) -> None:
        """Starts the workers, and builds an `executable_cls` in each for `execute`."""
        if self.workers:
            raise RuntimeError("This executor has started already. Call shutdown() first.")
        try:
            chosen = self._chosen_variables(extra_env_vars or {})
            self._hire(chosen)
            self._connect(chosen)
            recipe = executable_cls, executable_args, executable_kwargs
            _collect([worker.start_executable.remote(*recipe) for worker in self.workers])
        except BaseException:
            self.shutdown()
            raise

    def _chosen_variables(self, extra: Mapping[str, Any]) -> dict[str, str]:
        ours = environment.inherited(job_settings.environment())
        variables = {k: v for k, v in ours.items() if k.startswith(("HOROVOD_", "HVDBIND_"))}
        threads = str(max(1, int(self._demand.cpus)))
        variables.update(dict.fromkeys(environment.THREAD_LIMITS, threads))
        nics = self.settings.nics or job_settings.interfaces()
        if names := nics if isinstance(nics, str) else ",".join(nics):
            variables.update({job_settings.INTERFACE: names, "NCCL_SOCKET_IFNAME": names})
        return {**variables, **{name: str(value) for name, value in extra.items()}}

    def _hire(self, variables: Mapping[str, str]) -> None:
        group = ray.util.get_current_placement_group() if self._may_borrow_group else None
        if not group:
            group = self._own_group = self._demand.reserve(self.settings.placement_group_timeout_s)
        self.workers = self._demand.hire(group, group is self._own_group, variables)

    def _connect(self, chosen: Mapping[str, str]) -> None:
        asked, seconds = [w.landing.remote() for w in self.workers], self.settings.timeout_s
        if late := ray.wait(asked, num_returns=len(asked), timeout=seconds)[1]:
            raise TimeoutError(
                f"{len(late)} of {len(asked)} workers did not start in {seconds:g} s. "
                "Check that their placement group has room, or raise timeout_s."
            )
        landings = ray.get(asked)
        order = rank_order(landings)
        self.workers = [self.workers[index] for index in order]
        job = {launch.JOB: secrets.token_hex(16)}
        for worker, place in zip(self.workers, place_variables([landings[i] for i in order])):
            worker.update_env_vars.remote({**place, **job, **chosen})
            if job_settings.ALIAS_FOLDER in sys.path:
                worker.turn_alias_on.remote()
        one_host = len({landing.host for landing in landings}) == 1
        if not one_host or chosen.get(job_settings.ENGINE) == "gloo":
            hub = ray.get(self.workers[0].start_hub.remote(one_host))
            _collect([worker.update_env_vars.remote(hub) for worker in self.workers])

    def execute(self, fn: Callable[[Any], T], callbacks: Any = None) -> list[T]:
        """Calls `fn` on each worker's executable. `callbacks` serve only elastic executors."""
        return _collect([worker.execute.remote(fn) for worker in self._started()])

    def execute_single(self, fn: Callable[[Any], T]) -> T:
        """The same on rank 0 alone."""
        result: T = ray.get(self._started()[0].execute.remote(fn))
        return result

    def run(
        self,
        fn: Callable[..., T],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        callbacks: Any = None,
    ) -> list[T]:
        """Calls `fn` on every rank, and returns the results in order of rank."""
        return _collect(self.run_remote(fn, args, kwargs))

    def run_remote(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """The same, but returns Ray's references at once."""

        def call(_: object) -> Any:
            return fn(*args or (), **kwargs or {})

        return [worker.execute.remote(call) for worker in self._started()]

    def shutdown(self) -> None:
        while self.workers:
            ray.kill(self.workers.pop())
        if self._own_group:
            ray.util.remove_placement_group(self._own_group)
            self._own_group = None

    def _started(self) -> list[Any]:
        if not self.workers:
            raise RuntimeError("This executor has no workers. Call start() first.")
        return self.workers


def _collect(references: list[Any]) -> list[Any]:
    """Raises at the first failure, since the other ranks may wait for the failed one for ever."""
    results, pending = {}, references
    victim = None
    while pending:
        ready, pending = ray.wait(pending, timeout=EXPLAIN_SECONDS if victim else None)
        if not ready:
            break
        try:
            results[ready[0]] = ray.get(ready[0])
        except HorovodInternalError as error:
            victim = victim or error
    if victim:
        raise victim
    return [results[reference] for reference in references]
