"""A job whose ranks are Ray actors."""

from __future__ import annotations

import itertools
import math
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable, Optional, TypeVar

import ray
from ray.util.queue import Queue

from hvdbind.bootstrap import settings as job_settings
from hvdbind.bootstrap.placement import rank_variables
from hvdbind.contract.errors import HorovodInternalError
from hvdbind.ray.elastic import ElasticRayExecutor, ElasticSettings
from hvdbind.ray.strategy import BaseStrategy, ColocatedStrategy, PGStrategy
from hvdbind.ray.utils import chosen_variables, gpus_for, nics_to_env_var, own_interface
from hvdbind.runner.environment import needs_coordinator, new_job, start_coordinator
from hvdbind.runner.hosts import MOST_SLOTS

__all__ = ["Coordinator", "MiniSettings", "RayExecutor"]

T = TypeVar("T")
Callbacks = Optional[Sequence[Callable[[Any], object]]]

EXPLAIN_SECONDS = 2.0  # for the cause of a failure to show, once one of its victims has
LEAVING_SECONDS = 3.0  # for the workers to leave their job before they are killed
LOG_SECONDS = 0.05  # between looks for values that the workers have logged


@dataclass
class MiniSettings:
    """What `RayExecutor.create_settings` returns."""

    nics: Iterable[str] | None = None
    timeout_s: float = 30
    placement_group_timeout_s: float = 100
    discovery: Any = None  # for an elastic job with override_discovery=False


class RayExecutor:
    """Runs functions on ranks that are Ray actors.

    `settings` comes from `create_settings`. A job of fixed size takes `num_workers`, or else
    `num_hosts` with `num_workers_per_host`. Each worker gets `cpus_per_worker` CPUs and, with
    `use_gpu`, `gpus_per_worker` GPUs, in the caller's placement group if
    `use_current_placement_group` allows it. The executor sets OMP_NUM_THREADS from a worker's CPUs,
    and forwards the variables that start with `HOROVOD_` or `HVDBIND_`.

    `min_workers` or `max_workers` makes the job elastic, as with an `ElasticRayExecutor`, which
    explains the arguments after them. Those have no effect in a job of fixed size, where no worker
    comes or goes. Elastic workers last only for one `run` or `execute`, so each `execute` builds a
    new `executable_cls`, and `run_remote` and `execute_single` raise.

    Raises ValueError for arguments that contradict each other.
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
        self.settings = settings
        self.workers: list[Any] = []  # in order of rank
        self.strategy: BaseStrategy | None = None
        self._logged: Any = None  # a queue, once a call has had callbacks
        self._unfinished: list[Any] = []  # the other ranks' parts of a call that has failed
        self._elastic: ElasticRayExecutor | None = None
        self._build: Callable[[], Any] = type(None)
        if min_workers or max_workers:
            if num_hosts:
                raise ValueError("An elastic job takes its hosts as they come. Drop num_hosts.")
            rules = ElasticSettings(
                min_workers or 1, max_workers, reset_limit, elastic_timeout, settings.timeout_s,
                settings.nics, cooldown_range, num_workers, settings.discovery,
            )  # fmt: skip
            slot = use_gpu, cpus_per_worker, gpus_per_worker
            self._elastic = ElasticRayExecutor(rules, *slot, None, override_discovery)
            return
        if bool(num_workers) == bool(num_hosts):
            raise ValueError("Give exactly one of num_workers and num_hosts.")
        self._needs: dict[str, Any] = {
            "settings": settings,
            "use_gpu": use_gpu,
            "cpus_per_worker": cpus_per_worker,
            "gpus_per_worker": gpus_for(use_gpu, gpus_per_worker),
        }
        each = num_workers_per_host if num_hosts else 1
        self.num_workers = (num_hosts or num_workers or 0) * each
        if min(self.num_workers, each) < 1:
            raise ValueError("The numbers of workers and hosts must be at least 1.")
        if self.num_workers > MOST_SLOTS:
            raise ValueError(f"{self.num_workers} workers are past the limit of {MOST_SLOTS:,}.")
        self._num_hosts, self._may_borrow_group = num_hosts, use_current_placement_group

    @classmethod
    def create_settings(
        cls,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        ssh_str: str | None = None,
        placement_group_timeout_s: float = 100,
        nics: Iterable[str] | None = None,
    ) -> MiniSettings:
        """Returns the settings of an executor.

        `timeout_s` is for the actors to start, and `placement_group_timeout_s` for Ray to find room
        for them. `nics` names the network interfaces. The ssh arguments have no effect, as no ssh
        is run.
        """
        return MiniSettings(nics, timeout_s, placement_group_timeout_s)

    def start(
        self,
        executable_cls: type | None = None,
        executable_args: Sequence[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, Any] | None = None,
    ) -> None:
        """Starts the workers, with the variables in `extra_env_vars`.

        Each builds an `executable_cls` from the two other arguments, for `execute`. Raises
        TimeoutError if they do not start, and RuntimeError if they have already.
        """
        if self.workers:
            raise RuntimeError("This executor has started already. Call shutdown() first.")
        if self._elastic:
            self._elastic.env_vars = dict(extra_env_vars or {})
            if executable_cls:
                self._build = partial(
                    executable_cls, *executable_args or (), **executable_kwargs or {}
                )
            self._elastic.start()
            return
        try:
            self.strategy = self._choose_strategy()
            cpus = self.strategy.cpus_per_worker
            chosen = chosen_variables(cpus, self.settings.nics, extra_env_vars or {})
            self.workers, _ = self.strategy.create_workers(chosen)
            self._connect(self.strategy.hosts, chosen)
            recipe = executable_cls, executable_args, executable_kwargs
            self._collect([worker.start_executable.remote(*recipe) for worker in self.workers])
        except BaseException:
            self.shutdown()
            raise

    def _choose_strategy(self) -> BaseStrategy:
        """The caller's placement group outranks `num_hosts`, as it may hold all the room."""
        borrows = self._may_borrow_group and ray.util.get_current_placement_group()
        if self._num_hosts and not borrows:
            each = self.num_workers // self._num_hosts
            return ColocatedStrategy(
                num_hosts=self._num_hosts, num_workers_per_host=each, **self._needs
            )
        return PGStrategy(
            num_workers=self.num_workers, force_create_placement_group=not borrows, **self._needs
        )

    def _connect(self, hosts: Sequence[str], chosen: Mapping[str, str]) -> None:
        variables = new_job()
        if needs_coordinator(hosts, chosen):
            # Beside rank 0, since the driver may be outside the cluster.
            variables |= ray.get(self.workers[0].start_coordinator.remote(len(set(hosts)) == 1))
        for worker in self.workers:
            worker.update_env_vars.remote(variables)
            if job_settings.ALIAS_FOLDER in sys.path:
                worker.turn_alias_on.remote()

    def execute(self, fn: Callable[[Any], T], callbacks: Callbacks = None) -> list[T]:
        """Calls `fn` on each worker's executable. The rest is as in `run`."""
        if self._elastic:
            build = self._build
            return self._elastic.run(lambda: fn(build()), callbacks)
        workers = self._started()
        if not callbacks:
            return self._collect([worker.execute.remote(fn) for worker in workers])
        if self._logged is None:
            self._logged = Queue(actor_options={"num_cpus": 0})
        references = []
        for worker in workers:
            worker.set_queue.remote(self._logged)
            references.append(worker.execute.remote(fn))
            worker.set_queue.remote(None)
        return self._collect(references, callbacks)

    def execute_single(self, fn: Callable[[Any], T]) -> T:
        """Calls `fn` on rank 0's executable alone, and returns its result."""
        result: T = ray.get(self._started()[0].execute.remote(fn))
        return result

    def run(
        self,
        fn: Callable[..., T],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        callbacks: Callbacks = None,
    ) -> list[T]:
        """Calls `fn(*args, **kwargs)` on every rank, and returns the results in order of rank.

        Each callback gets every value that a worker gives to `ray_logger.log`. Raises the error of
        the first rank to fail. The next call then gives the other ranks `timeout_s` seconds to end.
        If they do not, it raises RuntimeError, and you must call `shutdown` and `start`.
        """
        call = partial(fn, *args or (), **kwargs or {})
        if self._elastic:
            return self._elastic.run(call, callbacks)
        return self.execute(lambda _: call(), callbacks)

    def run_remote(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """As `run`, but returns Ray's references at once. An elastic job does not have it."""

        def call(_: object) -> Any:
            return fn(*args or (), **kwargs or {})

        return [worker.execute.remote(call) for worker in self._started()]

    def shutdown(self) -> None:
        """Lets the ranks leave their job, which ends the timeline, and then ends the actors."""
        if self.workers and not self._unfinished:
            leaving = [worker.leave_job.remote() for worker in self.workers]
            ray.wait(leaving, num_returns=len(leaving), timeout=LEAVING_SECONDS)
        if self.strategy:
            self.strategy.shutdown()
        if self._logged is not None:
            self._logged.shutdown(force=True)
        self.workers, self._unfinished, self._logged = [], [], None

    def _started(self) -> list[Any]:
        if self._elastic:
            raise NotImplementedError("An elastic job has no lasting workers. Use run or execute.")
        if not self.workers:
            raise RuntimeError("This executor has no workers. Call start() first.")
        # A rank that still waits in the last call's collective would meet one of the next call's.
        if busy := self._unfinished:
            seconds = self.settings.timeout_s
            self._unfinished = ray.wait(busy, num_returns=len(busy), timeout=seconds)[1]
        if self._unfinished:
            raise RuntimeError(
                f"{len(self._unfinished)} of {self.num_workers} ranks are still in the last call, "
                "which has failed, and may be waiting for the rank that left it. Call shutdown() "
                "and then start(). If they are only slow, raise timeout_s."
            )
        return self.workers

    def _collect(self, references: list[Any], callbacks: Callbacks = None) -> list[Any]:
        """Raises at the first failure, since the other ranks may wait for that one for ever."""
        results: dict[Any, Any] = {}
        victim, give_up = None, math.inf
        self._unfinished = references
        while self._unfinished and time.monotonic() < give_up:
            seconds = LOG_SECONDS if callbacks or victim else None
            ready, self._unfinished = ray.wait(self._unfinished, timeout=seconds)
            if callbacks:
                logged = self._logged.get_nowait_batch(self._logged.size())
                for value, callback in itertools.product(logged, callbacks):
                    callback(value)
            try:
                results.update(zip(ready, ray.get(ready)))
            except HorovodInternalError as error:
                victim, give_up = victim or error, time.monotonic() + EXPLAIN_SECONDS
        if victim:
            raise victim
        return [results[reference] for reference in references]


class Coordinator:
    """Gives their variables to the actors of a trainer that starts its own.

    Call `register` for every worker, and then give each the variables from `finalize_registration`
    and `establish_rendezvous`.
    """

    def __init__(self, settings: Any) -> None:
        self.settings = settings
        self.hostnames: set[str] = set()
        self._nodes: dict[int, str] = {}  # by rank
        self._process: Any = None  # which ends once this object and the ranks are gone

    @property
    def world_size(self) -> int:
        """The number of ranks that have been registered."""
        return len(self._nodes)

    def register(self, hostname: str, node_id: str, world_rank: int) -> None:
        """Notes the host and the node of the rank `world_rank`."""
        self.hostnames.add(hostname)
        self._nodes[world_rank] = node_id

    def finalize_registration(self) -> dict[int, dict[str, str]]:
        """Returns the variables that tell each rank its place. Raises ValueError for a gap."""
        if sorted(self._nodes) != list(range(self.world_size)):
            raise ValueError(f"Ranks must count from 0 without gaps, not {sorted(self._nodes)}.")
        return dict(enumerate(rank_variables([node for _, node in sorted(self._nodes.items())])))

    def establish_rendezvous(self) -> dict[str, str]:
        """Returns the variables by which the ranks meet, which are the same for all."""
        environment, variables = job_settings.environment(), new_job()
        if needs_coordinator(list(self._nodes.values()), environment):
            nics = self.settings.nics or job_settings.interfaces() or own_interface()
            environment.update(nics_to_env_var(nics))
            self._process = start_coordinator(environment, all_here=False)
            variables.update(self._process.address.variables())
        return variables

    def __del__(self) -> None:
        if self._process:
            self._process.release()
