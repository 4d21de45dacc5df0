"""The driver's back end on Spark: a barrier stage, with an agent and a rank in each task."""

from __future__ import annotations

import json
import queue
import secrets
import socket
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import pyspark

from hvdbind.bootstrap import settings
from hvdbind.control import links
from hvdbind.control.daemon import listen
from hvdbind.runner.backend import AgentClient, Program, readable
from hvdbind.runner.environment import (
    THREAD_LIMITS,
    Landing,
    for_a_cluster,
    landing_variables,
    rank_order,
    visible_gpus,
)
from hvdbind.runner.function import WORKER
from hvdbind.runner.plan import Plan
from hvdbind.spark import task
from hvdbind.spark.task import Greeting

START_SECONDS = 600
REGISTERING_SECONDS = 15  # for the executors of a new application, which come one by one
ENDING_SECONDS = 5
POLL_SECONDS = 0.05


class _TaskAgent(AgentClient):
    def __init__(
        self, name: str, program: Program, link: socket.socket, fixed: Mapping[str, str]
    ) -> None:
        """The `fixed` variables outrank those that the driver would choose."""
        with link:  # which stays open until both files are closed
            super().__init__(name, program, link.makefile("wb", 0), link.makefile("rb", 0))  # type: ignore[arg-type]
        self._fixed = fixed

    def start(self, worker: int, variables: Mapping[str, str]) -> None:
        super().start(worker, {**variables, **self._fixed})


class Tasks:
    def __init__(self, context: Any, plan: Plan, python: str | None) -> None:
        self._context, self._plan, self._python = context, plan, python
        self._secret, self._tag = secrets.token_hex(32), f"hvdbind-{secrets.token_hex(8)}"
        self._has_tags = hasattr(context, "addJobTag")  # which leave the caller's job group alone
        host = context.getConf().get("spark.driver.host")
        self._listener = listen(context.getConf().get("spark.driver.bindAddress", host).strip("[]"))
        self._endpoint = f"{host}:{self._listener.getsockname()[1]}"
        self._arrivals: queue.SimpleQueue[tuple[Greeting, socket.socket]] = queue.SimpleQueue()
        self._called: dict[int, tuple[Greeting, socket.socket]] = {}  # by partition
        self._unused: list[AgentClient] = []
        self._failure: Exception | None = None
        self._stage = pyspark.InheritableThread(self._run_stage, daemon=True)

    def start(self, seconds: float | None) -> list[str]:
        """Returns the host of each rank, once every task has called."""
        self._check_slots(REGISTERING_SECONDS if seconds is None else seconds)
        threading.Thread(target=self._accept, name="hvdbind spark", daemon=True).start()
        self._stage.start()
        greetings, sockets = zip(*self._await_tasks(START_SECONDS if seconds is None else seconds))
        order = rank_order([greeting.landing for greeting in greetings])
        landings = [greetings[index].landing for index in order]
        self._unused = [self._agent(greetings[i], sockets[i], landings) for i in order]
        return [agent.name for agent in self._unused]

    def _check_slots(self, patience: float) -> None:
        """Spark itself would try for ten minutes."""
        spark, give_up = self._context._jsc.sc(), time.monotonic() + patience
        profile = spark.resourceProfileManager().defaultResourceProfile()
        while (slots := spark.maxNumConcurrentTasks(profile)) < self._plan.size:
            if spark.isLocal() or time.monotonic() > give_up:
                raise ValueError(
                    f"num_proc is {self._plan.size}, but Spark can run only {slots} tasks at once. "
                    "Lower it, add executors, or give start_timeout if they are still starting."
                )
            time.sleep(POLL_SECONDS)

    def _run_stage(self) -> None:
        context, size = self._context, self._plan.size
        serve = partial(task.serve, self._endpoint, self._secret, settings.ALIAS_FOLDER in sys.path)
        try:
            if self._has_tags:
                context.addJobTag(self._tag)
            else:
                context.setJobGroup(self._tag, "hvdbind.spark.run")
            context.parallelize(range(size), size).barrier().mapPartitions(serve).collect()
        except Exception as error:
            self._failure = error

    def _check_stage(self) -> None:
        if self._failure:
            cause = str(getattr(self._failure, "java_exception", self._failure))
            raise RuntimeError(f"Spark has ended the job: {cause}") from None

    def _accept(self) -> None:
        with suppress(OSError):  # the listener is closed
            while True:
                link, _ = self._listener.accept()
                threading.Thread(target=self._greet, args=[link], daemon=True).start()

    def _greet(self, link: socket.socket) -> None:
        try:
            links.admit(link, self._secret)
            partition, landing, *rest = json.loads(links.receive_frame(link))
        except (OSError, ValueError):
            link.close()
        else:
            link.settimeout(None)
            links.keep_alive(link, settings.link_seconds(self._plan.environment))
            self._arrivals.put((Greeting(partition, Landing(*landing), *rest), link))

    def _await_tasks(self, seconds: float) -> list[tuple[Greeting, socket.socket]]:
        give_up, size = time.monotonic() + seconds, self._plan.size
        while len(self._called) < size:
            self._check_stage()
            if time.monotonic() > give_up:
                raise TimeoutError(
                    f"{len(self._called)} of {size} Spark tasks have reached the driver at "
                    f"{self._endpoint} in {seconds:g} s. Check that other jobs leave them room, or "
                    "raise start_timeout."
                )
            with suppress(queue.Empty):
                greeting, link = self._arrivals.get(timeout=POLL_SECONDS)
                self._called[greeting.partition] = greeting, link
        return [self._called[partition] for partition in range(size)]

    def _agent(
        self, greeting: Greeting, link: socket.socket, landings: list[Landing]
    ) -> AgentClient:
        own, plan = greeting.landing, self._plan
        visible = visible_gpus(own, landings)
        fixed = {
            **dict.fromkeys(THREAD_LIMITS, str(greeting.cpus)),
            **landing_variables(own, landings),
            task.OWN_GPUS: " ".join(str(visible.index(gpu)) for gpu in own.gpus),
            **plan.assignments,
        }
        command = [self._python or greeting.python, "-m", WORKER]
        program = Program(command, for_a_cluster(plan.environment), greeting.cwd)
        namesakes = list(dict.fromkeys(x.host for x in landings if x.hostname == own.hostname))
        suffix = f" ({namesakes.index(own.host) + 1})" if len(namesakes) > 1 else ""
        return _TaskAgent(own.hostname + suffix, program, link, fixed)

    def connect(self, host: str) -> AgentClient:
        agent = next(agent for agent in self._unused if agent.name == host)
        self._unused.remove(agent)
        return agent

    def wait(self, agents: Sequence[AgentClient], seconds: float) -> list[AgentClient]:
        try:
            self._check_stage()
        finally:
            self._failure = None  # so that the driver can go on to stop the ranks
        return readable(agents, seconds)

    def close(self) -> None:
        links.close(self._listener)
        for _, link in self._called.values():
            link.close()
        if self._stage.is_alive():
            self._stage.join(ENDING_SECONDS if len(self._called) == self._plan.size else 0)
        if self._stage.is_alive():
            cancel = "cancelJobsWithTag" if self._has_tags else "cancelJobGroup"
            getattr(self._context, cancel)(self._tag)
            self._stage.join(ENDING_SECONDS)
