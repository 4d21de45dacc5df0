"""Elastic jobs on Ray. hvdrun's driver runs them, in the caller's process."""

from __future__ import annotations

import math
import queue
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Callable, NamedTuple, TypeVar

import ray

from hvdbind.bootstrap import launch, settings
from hvdbind.common import basics
from hvdbind.ray import ray_logger
from hvdbind.ray.utils import chosen_variables, gpus_for, on_node, own_interface
from hvdbind.runner import function
from hvdbind.runner.agent_server import AgentServer
from hvdbind.runner.backend import Agent
from hvdbind.runner.plan import Elasticity
from hvdbind.runner.supervisor import supervise

T = TypeVar("T")


class RayHostDiscovery:
    """Finds the slots of the cluster's live nodes, each with that many CPUs and GPUs."""

    def __init__(
        self, use_gpu: bool = False, cpus_per_slot: float = 1, gpus_per_slot: float | None = 1
    ) -> None:
        self._needs = {"CPU": cpus_per_slot, "GPU": (gpus_per_slot or 1) if use_gpu else 0}

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        """Returns the number of slots at each node's address."""
        slots: Counter[str] = Counter()
        for node in ray.nodes():
            has = node["Resources"] if node["Alive"] else {}
            fitting = (has.get(kind, 0) // need for kind, need in self._needs.items() if need)
            slots[node["NodeManagerAddress"]] += int(min(fitting, default=has.get("CPU", 0)))
        return dict(+slots)


class TestDiscovery(RayHostDiscovery):
    """For trying out an elastic program: it withdraws a node or restores one, now and then.

    That happens every `change_frequency_s` seconds, and leaves from `min_hosts` to `max_hosts`.
    """

    __test__ = False  # pytest would collect it

    def __init__(
        self, min_hosts: int, max_hosts: int, change_frequency_s: float, use_gpu: bool = False,
        cpus_per_slot: float = 1, gpus_per_slot: float | None = 1, verbose: bool = True,
    ) -> None:  # fmt: skip
        super().__init__(use_gpu, cpus_per_slot, gpus_per_slot)
        self._least, self._most, self._verbose = min_hosts, max_hosts, verbose
        self._period, self._next_change = change_frequency_s, math.inf
        self._withdrawn: set[str] = set()

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        """Returns the number of slots at each node that is not withdrawn."""
        slots, now = super().find_available_hosts_and_slots(), time.monotonic()
        if now >= self._next_change:
            self._next_change = math.inf
            self._change(set(slots))
        self._next_change = min(self._next_change, now + self._period)
        return {host: count for host, count in slots.items() if host not in self._withdrawn}

    def _change(self, hosts: set[str]) -> None:
        offered = hosts - self._withdrawn
        choices = [*offered] * (len(offered) > self._least)
        choices += [*hosts - offered] * (len(offered) < self._most)
        if choices:
            host = random.SystemRandom().choice(choices)  # which leaves the program's seed alone
            self._withdrawn ^= {host}
            if self._verbose:
                print(f"{'Withdrawing' if host in offered else 'Restoring'} the node {host}.")


@dataclass
class ElasticSettings:
    min_num_proc: int = 1
    max_num_proc: int | None = None
    reset_limit: int | None = None
    elastic_timeout: float = 600
    timeout_s: float = 30
    nics: Iterable[str] | None = None
    cooldown_range: Sequence[float] | None = None
    num_proc: int | None = None  # to start with, if more than the least
    discovery: Any = None


class ElasticRayExecutor:
    """Runs a function on every slot of the cluster, as nodes and workers come and go.

    `settings` comes from `create_settings`. A slot has `cpus_per_slot` CPUs and, with `use_gpu`,
    `gpus_per_slot` GPUs. The workers get the variables in `env_vars`. The function runs in a thread
    that is not its actor's main one. The slot of a dead actor is used again only with a
    `cooldown_range`.

    With `override_discovery=False`, `settings.discovery` finds the slots. It can be a `FixedHosts`
    or a `HostDiscoveryScript` from `horovod.runner.elastic.discovery`, or a `TestDiscovery`.

    Raises ValueError for arguments that contradict each other.
    """

    @staticmethod
    def create_settings(
        min_num_proc: int = 1,
        max_num_proc: int | None = None,
        reset_limit: int | None = None,
        elastic_timeout: float = 600,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        nics: Iterable[str] | None = None,
        min_np: int | None = None,
        max_np: int | None = None,
        **kwargs: Any,
    ) -> ElasticSettings:
        """Returns the settings of an elastic executor.

        The limits are those of hvdrun's flags, and `timeout_s` is for an actor to start. The other
        keywords are `cooldown_range`, `num_proc` and `discovery`. `ssh_identity_file` and `verbose`
        have no effect, as no ssh is run and every change of members is reported.
        """
        kwargs.pop("verbose", None)
        limits = min_np or min_num_proc, max_np or max_num_proc, reset_limit
        return ElasticSettings(*limits, elastic_timeout, timeout_s, nics, **kwargs)

    def __init__(
        self,
        settings: ElasticSettings,
        use_gpu: bool = False,
        cpus_per_slot: float = 1,
        gpus_per_slot: float | None = None,
        env_vars: Mapping[str, Any] | None = None,
        override_discovery: bool = True,
    ) -> None:
        least, most = settings.min_num_proc, settings.max_num_proc or math.inf
        self._size = settings.num_proc or least
        if not 1 <= least <= self._size <= most:
            raise ValueError(f"A job cannot have from {least} to {most} workers, and {self._size}.")
        self._resources = cpus_per_slot, gpus_for(use_gpu, gpus_per_slot)
        if override_discovery:
            settings.discovery = RayHostDiscovery(use_gpu, *self._resources)
        elif settings.discovery is None:
            raise ValueError("With override_discovery=False, set settings.discovery first.")
        self.settings, self.env_vars = settings, dict(env_vars or {})

    def start(self) -> None:
        """Connects to Ray if need be. The workers start with each `run`."""
        if not ray.is_initialized():
            ray.init()

    def run(
        self, worker_fn: Callable[[], T], callbacks: Sequence[Callable[[Any], object]] | None = None
    ) -> list[T]:
        """Returns the results of the last members, in order of rank.

        Each callback gets every value that a worker gives to `ray_logger.log`. Raises the error of
        a last member that failed, TimeoutError if there are too few slots for too long, and
        ChildProcessError if the state is lost or there are too many resets.
        """
        settings = self.settings
        cooldown = settings.cooldown_range
        rules = Elasticity(
            settings.min_num_proc, settings.max_num_proc or math.inf,
            settings.discovery.find_available_hosts_and_slots, 1, settings.elastic_timeout,
            settings.reset_limit, (cooldown[0], cooldown[1]) if cooldown else None,
        )  # fmt: skip
        plan = function.plan_for(worker_fn, 1, sys.executable, ["--hosts", "localhost"])
        variables = chosen_variables(self._resources[0], settings.nics, self.env_vars)
        environment = {**plan.environment, **variables}
        plan = plan._replace(size=self._size, environment=environment, elasticity=rules)
        actors = Actors(
            Recipe(worker_fn, *self._resources, variables, settings.timeout_s, callbacks or ())
        )
        members, failure = supervise(plan, {}, actors)
        if failure:
            ray.get(actors.outcomes[failure.worker.number])
            raise RuntimeError(failure.message)
        return list(ray.get([actors.outcomes[worker.number] for worker in members]))


# The driver's back end on Ray, for elastic jobs. Each worker is an actor, and its own agent.

EXCHANGE_SECONDS = 0.05
# A worker's local rank changes, so it must see all of its host's GPUs.
_ALL_GPUS = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}


class Recipe(NamedTuple):
    """What every worker is and does."""

    function: Callable[[], Any]
    cpus: float
    gpus: float
    variables: Mapping[str, str]
    start_seconds: float
    callbacks: Sequence[Callable[[Any], object]]


class _Worker:
    """`run` has one of the actor's two threads, and `exchange` the other."""

    def __init__(self, files: Mapping[str, bytes], aliased: bool) -> None:
        self._entries: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._logged: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._server = AgentServer(lambda _, *entry: self._entries.put(entry)).__enter__()
        self._server.files.update(files)
        settings.adopt({launch.AGENT: self._server.address})
        if not settings.interfaces() and (interface := own_interface()):
            settings.adopt({settings.INTERFACE: interface})
        if aliased:
            sys.path.insert(0, settings.ALIAS_FOLDER)
        ray_logger.configure(self._logged)

    def run(self, function: Callable[[], Any]) -> Any:
        try:
            result = function()
        except SystemExit as ending:  # as a worker does that is no longer needed
            if ending.code:
                raise RuntimeError(f"The function called sys.exit({ending.code!r}).") from None
            result = None
        basics.shutdown()
        return result

    def exchange(self, files: Mapping[str, bytes]) -> tuple[list[Any], list[Any]]:
        self._server.files.update(files)
        time.sleep(EXCHANGE_SECONDS * self._entries.empty())
        return _drain(self._entries), _drain(self._logged)


def _drain(waiting: queue.SimpleQueue[Any]) -> list[Any]:
    return [waiting.get() for _ in range(waiting.qsize())]


@dataclass
class _Running:
    actor: Any
    outcome: Any  # Ray's references, to the call of `run` and to the latest of `exchange`
    exchange: Any
    must_answer_by: float
    is_ending: bool = False  # `run` has ended, and `exchange` was called after that


class _Node(Agent):
    def __init__(self, address: str, recipe: Recipe, outcomes: dict[int, Any]) -> None:
        super().__init__(address)
        self._recipe, self._outcomes = recipe, outcomes
        self._files: dict[str, bytes] = {}
        self._running: dict[int, _Running] = {}

    def start(self, worker: int, variables: Mapping[str, str]) -> None:
        recipe = self._recipe
        actor = ray.remote(_Worker).options(
            num_cpus=recipe.cpus,
            num_gpus=recipe.gpus,
            resources=on_node(self.name),
            max_concurrency=2,
            runtime_env={
                "env_vars": {**variables, **(_ALL_GPUS if recipe.gpus else {}), **recipe.variables}
            },
        ).remote(self._files, settings.ALIAS_FOLDER in sys.path)  # fmt: skip
        outcome = self._outcomes[worker] = actor.run.remote(recipe.function)
        deadline = time.monotonic() + recipe.start_seconds
        self._running[worker] = _Running(actor, outcome, actor.exchange.remote({}), deadline)

    def put(self, name: str, content: bytes) -> None:
        self._files[name] = content

    def events(self) -> Iterator[Sequence[Any]]:
        if not self.cores:
            yield "ready", 1, False
        for worker, running in list(self._running.items()):
            if ray.wait([running.exchange], timeout=0)[0]:
                yield from self._hear(worker, running)
            elif time.monotonic() > running.must_answer_by:
                seconds = self._recipe.start_seconds
                yield from self._end(worker, f"Ray found no room in {seconds:g} s (timeout_s).")

    def _hear(self, worker: int, running: _Running) -> Iterator[Sequence[Any]]:
        entries, logged = [], []
        with suppress(ray.exceptions.RayError):  # of which the outcome tells
            entries, logged = ray.get(running.exchange)
        yield from (("entry", *entry) for entry in entries)
        for value in logged:
            for callback in self._recipe.callbacks:
                callback(value)
        if running.is_ending:
            yield from self._end(worker, _error_of(running.outcome))
        else:
            running.is_ending = bool(ray.wait([running.outcome], timeout=0)[0])
            running.exchange = running.actor.exchange.remote(self._files)
            running.must_answer_by = float("inf")

    def _end(self, worker: int, error: str) -> Iterator[Sequence[Any]]:
        ray.kill(self._running.pop(worker).actor)
        if error:
            yield "output", worker, 2, f"{error}\n".encode().decode("latin-1")
        yield "exited", worker, int(bool(error)), None

    def signal(self, worker: int, number: int) -> None:
        """Ray can only kill an actor."""
        if worker in self._running and number in (signal.SIGTERM, signal.SIGKILL):
            ray.kill(self._running[worker].actor)

    def pass_on(self, number: int) -> None:
        if number not in (signal.SIGUSR1, signal.SIGUSR2):
            self.dismiss()

    def release(self, worker: int) -> None:
        """Its actor was killed when it ended."""

    def dismiss(self) -> None:
        for running in self._running.values():
            ray.kill(running.actor)


def _error_of(outcome: Any) -> str:
    try:
        ray.get(outcome)
    except ray.exceptions.RayError as error:
        return str(error)
    return ""


class Actors:
    def __init__(self, recipe: Recipe) -> None:
        self.outcomes: dict[int, Any] = {}  # Ray's reference to the result of each worker
        self._recipe = recipe
        self._nodes: dict[str, _Node] = {}

    def connect(self, host: str) -> Agent:
        return self._nodes.setdefault(host, _Node(host, self._recipe, self.outcomes))

    def wait(self, agents: Sequence[Agent], seconds: float) -> Sequence[Agent]:
        time.sleep(seconds)
        return agents
