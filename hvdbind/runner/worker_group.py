"""A job's processes, on whichever hosts, and the means to see that all of them end."""

from __future__ import annotations

import base64
import itertools
import json
import math
import signal
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from hvdbind.bootstrap.launch import JOB
from hvdbind.bootstrap.placement import rank_variables, topologies
from hvdbind.bootstrap.worker_events import JOINED, LEFT, MEMBERSHIP, Membership
from hvdbind.control.daemon import CoordinatorProcess
from hvdbind.runner import torch_variables
from hvdbind.runner.backend import Agent, Backend
from hvdbind.runner.environment import needs_coordinator, new_job, start_coordinator, thread_limits
from hvdbind.runner.hosts import HERE, own_name
from hvdbind.runner.output import BUSY_HOLD_SECONDS, HOLD_SECONDS, Relay
from hvdbind.runner.plan import Plan
from hvdbind.runner.signals import ENDING, Signals
from hvdbind.runner.store_site import Site
from hvdbind.status.board import LAUNCHING, Contact
from hvdbind.status.posting import Poster, job_id

POLL_SECONDS = 0.02
STOP_SECONDS = 2.0  # after a failure, between asking the other ranks to stop and killing them
CLOSING_SECONDS = 0.5
CUT_OFF = 255  # the status of a rank whose host is lost, as ssh has it


@dataclass
class Worker:
    number: int
    agent: Agent
    status: int | None = None  # negative for a signal
    outcome: bytes | None = None  # of `hvdbind.run`
    entries: dict[str, Any] = field(default_factory=dict)  # its latest of each kind
    ended: int | None = None  # when it left the job or else exited, as a count of events

    def fate(self) -> str:
        if self.status == CUT_OFF and self.agent.problem:
            return f"hvdrun {self.agent.problem}"
        return _fate(self.status)


def _fate(status: int | None) -> str:
    if status and status < 0:
        return f"it was ended by signal {-status} ({signal.strsignal(-status)})."
    return f"it exited with status {status}."


class WorkerGroup:
    def __init__(
        self, plan: Plan, files: Mapping[str, bytes], signals: Signals, backend: Backend
    ) -> None:
        """The ranks can fetch the `files` from their agents."""
        self.workers: list[Worker] = []
        self.lost_coordinators = 0
        self.own_name = own_name(plan.hosts, is_whole_job=True)
        self._plan = plan
        self._files = dict(files)
        self._signals = signals
        self._backend = backend
        self._agents: list[Agent] = []
        self._events = itertools.count()
        self._job = new_job()
        self._coordinator: CoordinatorProcess | None = None
        self._grace_ends = math.inf
        self._poster: Poster | None = None
        self.relay = Relay(plan.size, plan.log_folder, plan.timestamps, plan.output)

    @property
    def is_ending(self) -> bool:
        """Whether the ranks have been asked to end, and so are in their grace period."""
        return self._grace_ends < math.inf

    @property
    def is_out_of_time(self) -> bool:
        return self.is_ending and (self._signals.repeated or time.monotonic() > self._grace_ends)

    def places(self, hosts: list[str], generation: int = 0) -> list[dict[str, str]]:
        """The variables of ranks on these hosts, with those of a coordinator if they need one.

        The coordinator is new each time, since the last one may be the reason for a reset.
        """
        self._check_coordinator()
        self._stop_coordinator()
        environment, all_here = self._plan.environment, set(hosts) == {HERE}
        places = self.rank_variables(hosts)
        if needs_coordinator(hosts, environment):
            coordinator = self._coordinator = start_coordinator(environment, all_here)
            self._trace(f"the coordinator listens at {coordinator.address.endpoints}")
            places = [{**own, **coordinator.address.variables()} for own in places]
        if self._poster or HERE not in hosts:
            with suppress(OSError, ImportError):  # the job runs all the same
                self._announce([own["HOROVOD_HOSTNAME"] for own in places], generation)
        return places

    def _announce(self, hosts: list[str], generation: int) -> None:
        """Lets `hvdrun --status` find the job on this host, which has none of its ranks."""
        job, contact = job_id(self._job[JOB]), None
        if self._coordinator:
            endpoints, secret = self._coordinator.address
            contact = Contact(endpoints.partition(",")[0], secret, job)
        self._poster = self._poster or Poster(job, self._plan.command)
        self._poster.post(
            job=job, phase=LAUNCHING, generation=generation, size=len(hosts), contact=contact,
            roster=[(host, None) for host in hosts],
        )  # fmt: skip

    def rank_variables(self, hosts: list[str]) -> list[dict[str, str]]:
        """What tells each rank its place, and the name by which its peers know its host."""
        names = (self.own_name if host == HERE else host.rpartition("@")[2] for host in hosts)
        places = [
            {**variables, "HOROVOD_HOSTNAME": name}
            for variables, name in zip(rank_variables(hosts), names)
        ]
        if self._plan.for_torch:
            for own, place in zip(places, topologies(hosts)):
                own.update(self.unless_assigned(torch_variables.of_rank(place)))
        return places

    def unless_assigned(self, variables: Mapping[str, str]) -> dict[str, str]:
        """What the user has put before the command holds."""
        return {k: v for k, v in variables.items() if k not in self._plan.assignments}

    def _check_coordinator(self) -> None:
        if self._coordinator and (status := self._coordinator.poll()) is not None:
            self.lost_coordinators += 1
            self._stop_coordinator()
            self.relay.say(f"the job's coordinator is lost: {_fate(status)}")

    def _stop_coordinator(self) -> None:
        if self._coordinator:
            self._coordinator.stop()
        self._coordinator = None

    def agent(self, host: str) -> Agent:
        """Connects, unless it has already. Ranks can start once its cores are known."""
        if (agent := self._backend.connect(host)) not in self._agents:
            self._agents.append(agent)
            self._trace(f"starting an agent on {host}: {agent}")
        return agent

    def start(self, agent: Agent, variables: Mapping[str, str], ranks_there: int) -> int:
        number = len(self.workers)
        self.workers.append(Worker(number, agent))
        self.relay.add(number)
        limits = thread_limits(
            self._plan.rank_environment, agent.cores or 1, agent.under_quota, ranks_there
        )
        agent.start(number, {**limits, **self._plan.assignments, **self._job, **variables})
        self._trace(f"starting rank {number} on {agent.name}")
        return number

    def post(self, membership: Membership) -> None:
        content = json.dumps(membership).encode()
        if content != self._files.get(MEMBERSHIP):
            self._files[MEMBERSHIP] = content
            for agent in self._agents:
                if agent.cores:
                    agent.put(MEMBERSHIP, content)

    def exited(self) -> list[int]:
        return [number for number, worker in enumerate(self.workers) if worker.status is not None]

    def poll(self) -> None:
        is_busy = False
        if self.relay.is_full():
            time.sleep(POLL_SECONDS)
        else:
            is_busy = self._hear_from_agents()
        self._check_coordinator()
        self.relay.release(BUSY_HOLD_SECONDS if is_busy else HOLD_SECONDS)
        self._pass_signals_on()  # last, so that the caller acts on no death that a signal explains

    def _hear_from_agents(self) -> bool:
        """Returns whether any had something to say."""
        has_heard = False
        for agent in self._backend.wait(self._agents, POLL_SECONDS):
            for kind, *details in agent.events():
                getattr(self, f"_on_{kind}")(agent, *details)
                has_heard = True
        for agent in list(self._agents):
            if agent.problem:
                self._lose(agent)
        return has_heard

    def _pass_signals_on(self) -> None:
        while number := self._signals.take():
            if number == signal.SIGTSTP:
                self._suspend()
            else:
                self._pass_on(number, signal.Signals(number).name)
        if self.relay.is_broken() and not self.is_ending:
            self._pass_on(signal.SIGTERM, "the reader of the output has ended")

    def _suspend(self) -> None:
        """The ranks get SIGSTOP, since the kernel drops SIGTSTP in a session with no shell."""
        running = [worker.number for worker in self.workers if worker.status is None]
        for number in running:
            self.signal(number, signal.SIGSTOP)
        began = time.monotonic()
        while any(a.has_orders_waiting() for a in self._agents) and (
            time.monotonic() < began + STOP_SECONDS
        ):
            time.sleep(POLL_SECONDS / 10)
        self._signals.suspend()
        self._grace_ends += time.monotonic() - began
        for number in running:
            self.signal(number, signal.SIGCONT)

    def _pass_on(self, number: int, cause: str) -> None:
        for agent in self._agents:
            agent.pass_on(number)
        if number in ENDING and not self.is_ending:
            seconds = self._plan.grace_period
            self._grace_ends = time.monotonic() + seconds
            self.relay.lose_patience()
            if self._running():
                self.relay.say(
                    f"{cause}: the ranks have {seconds:g} s to end (--grace-period). "
                    "Another signal kills them."
                )

    def _running(self) -> int:
        return len(self.workers) - len(self.exited())

    def _on_ready(self, agent: Agent, cores: int, under_quota: bool, address: str = "") -> None:
        agent.cores, agent.under_quota = cores, under_quota
        agent.address = "" if agent.name == HERE else address  # here it is the user's own login
        for name, content in self._files.items():
            agent.put(name, content)

    def _on_site(self, agent: Agent, *site: Any) -> None:
        agent.site = Site(*site)

    def _on_output(self, _: Agent, number: int, stream: int, text: str) -> None:
        self.relay.feed(number, stream, text.encode("latin-1"))

    def _on_entry(self, _: Agent, number: int, event: str, detail: Any) -> None:
        worker = self.workers[number]
        worker.entries[event] = detail
        if event == LEFT:
            worker.ended = next(self._events)
        elif event == JOINED:
            worker.ended, worker.entries[LEFT] = None, 0

    def _on_exited(self, _: Agent, number: int, status: int, outcome: str | None) -> None:
        worker = self.workers[number]
        worker.status = status
        worker.outcome = None if outcome is None else base64.b64decode(outcome)
        worker.ended = next(self._events) if worker.ended is None else worker.ended

    def _lose(self, agent: Agent) -> None:
        self._agents.remove(agent)
        agent.dismiss()
        agent.reap(deadline=0)
        for number, worker in enumerate(self.workers):
            if worker.agent is agent and worker.status is None:
                self._on_exited(agent, number, CUT_OFF, None)

    def signal(self, number: int, *signals: int) -> None:
        """To a worker's whole process group."""
        for each in signals:
            self.workers[number].agent.signal(number, each)

    def release(self, number: int) -> None:
        """Ends whatever a worker that has exited left behind."""
        self.workers[number].agent.release(number)

    def stop(self) -> None:
        """Asks the ranks to end, unless a signal has, and gives them their time."""
        for number in range(0 if self.is_ending else len(self.workers)):
            self.signal(number, signal.SIGTERM, signal.SIGCONT)  # or a stopped one could not act
        end = time.monotonic() + min(STOP_SECONDS, self._plan.grace_period)
        while self._running() and (self.is_ending or time.monotonic() < end):
            if self.is_out_of_time:
                self.relay.say(f"killing the ranks that are still running ({self._running()}).")
                return
            self.poll()

    def close(self) -> None:
        agents, self._agents = self._agents, []
        for agent in agents:
            agent.dismiss()
        deadline = time.monotonic() + CLOSING_SECONDS
        for agent in agents:
            agent.reap(deadline)
        self._stop_coordinator()
        if self._poster:
            self._poster.close()
        self.relay.end_lines()
        deadline = time.monotonic() + CLOSING_SECONDS
        while not (
            self.relay.is_drained() or (self.is_out_of_time and time.monotonic() > deadline)
        ):
            time.sleep(POLL_SECONDS / 10)
            self._pass_signals_on()
        self.relay.close()

    def _trace(self, text: str) -> None:
        if self._plan.verbose:
            self.relay.say(text)
