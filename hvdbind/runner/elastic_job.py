"""A job whose members change.

It runs in generations. Each `init()` asks for a place, and the next generation forms once every
member of the last has asked or ended. Workers that hold the training state get the lowest ranks.
"""

from __future__ import annotations

import itertools
import signal
import time
from collections import Counter
from contextlib import closing

from hvdbind.bootstrap import launch, settings
from hvdbind.bootstrap.worker_events import HOLDS_STATE, SEEKS_PLACE, Membership
from hvdbind.runner.backend import Agent
from hvdbind.runner.discovery import Slots
from hvdbind.runner.plan import Plan
from hvdbind.runner.worker_group import WorkerGroup


class ElasticJob:
    def __init__(self, group: WorkerGroup, plan: Plan) -> None:
        assert plan.elasticity
        self._group, self._plan, self._rules = group, plan, plan.elasticity
        self._workers, self._say = group.workers, group.relay.say
        self._slots = Slots(plan, plan.elasticity, self._say)
        self._stall_limits = settings.stall_limits(plan.environment)
        self._membership = Membership([], [])
        self._dismissed: list[int] = []
        self._reaped: set[int] = set()
        self._connecting: dict[str, Agent] = {}
        self._waits: dict[str, float] = {}  # when each began
        self._told: set[str] = set()
        self._released: set[int] = set()

    def run(self) -> list[int]:
        """Returns the last members, once all of them have ended."""
        with closing(self._slots):
            while not self._is_over():
                if not self._group.is_ending:
                    self._slots.refresh()
                    self._group.own_name = self._slots.own_name or self._group.own_name
                    self._reap()
                    self._spawn()
                self._advance()
                self._group.post(self._updated_membership())
                self._group.poll()
        if self._group.is_ending and self._membership.members:
            for newcomer in set(self._live()).difference(self._membership.members):
                self._group.signal(newcomer, signal.SIGKILL)  # it has nothing to save
        return self._membership.members

    def _is_over(self) -> bool:
        if self._group.is_out_of_time:
            return True
        if self._membership.members:
            return not self._live(self._membership.members)
        return self._group.is_ending and not self._live()

    def _advance(self) -> None:
        """In the grace period those who cannot go on are dismissed, so that they can end."""
        try:
            self._consider_a_generation()
        except (ChildProcessError, TimeoutError) as error:
            if not self._group.is_ending:
                raise
            self._say(str(error))
            self._dismissed += self._live()

    def _live(self, numbers: list[int] | None = None) -> list[int]:
        numbers = list(range(len(self._workers))) if numbers is None else numbers
        return [n for n in numbers if self._workers[n].status is None and n not in self._dismissed]

    def _host(self, number: int) -> str:
        return self._workers[number].agent.name

    def _seeks_place(self, number: int) -> bool:
        after = self._membership.generation if number in self._membership.members else 0
        return self._workers[number].entries.get(SEEKS_PLACE) == after

    def _holds_state(self, number: int) -> bool:
        return HOLDS_STATE in self._workers[number].entries

    def _updated_membership(self) -> Membership:
        members, live = self._membership.members, self._live(self._membership.members)
        left = [n for n in members if n not in live or self._seeks_place(n)]
        outdated = set(self._candidates()) != set(live)
        return self._membership._replace(exited=left, outdated=outdated, dismissed=self._dismissed)

    def _reap(self) -> None:
        for number in set(self._group.exited()).difference(self._reaped, self._dismissed):
            self._reaped.add(number)
            worker = self._workers[number]
            self._slots.ban(self._host(number), for_good=not worker.status)
            if worker.status:
                self._say(f"worker {number} on {self._host(number)} is lost: {worker.fate()}")
        for number in set(self._group.exited()).difference(
            self._released, self._membership.members
        ):
            self._released.add(number)
            self._group.release(number)

    def _spawn(self) -> None:
        usable, busy = self._slots.usable(), Counter(map(self._host, self._live()))
        if not self._workers and sum(usable.values()) < self._first_size():
            return
        room = min(self._rules.most - sum(busy.values()), sum(usable.values()))
        vacancies = list(itertools.islice((usable - busy).elements(), max(0, int(room))))
        if self._are_connected(vacancies) and vacancies:
            hosts = [*busy.elements(), *vacancies]
            for host, guess in zip(vacancies, self._group.rank_variables(hosts)[-len(vacancies) :]):
                variables = {
                    **guess,
                    launch.WORKER: str(len(self._workers)),
                    "HOROVOD_ELASTIC": "1",
                }
                self._group.start(self._group.agent(host), variables, hosts.count(host))

    def _first_size(self) -> int:
        """-np is what a job waits for, unless hosts have failed it already."""
        all_usable = self._slots.usable() == self._slots.offered()
        return self._plan.size if all_usable else self._rules.least

    def _are_connected(self, hosts: list[str]) -> bool:
        agents = {h: self._connecting.get(h) or self._group.agent(h) for h in set(hosts)}
        self._connecting = {host: s for host, s in agents.items() if not (s.cores or s.problem)}
        for host in hosts:
            if agents[host].problem:
                self._slots.ban(host)
        for problem in filter(None, (agent.problem for agent in agents.values())):
            self._say(problem)
        return all(agent.cores and not agent.problem for agent in agents.values())

    def _candidates(self) -> list[int]:
        """Who would be in the next generation, in order of rank."""
        members = self._live(self._membership.members)
        newcomers = [n for n in self._live() if n not in members and self._seeks_place(n)]
        room, chosen = self._slots.offered(), []
        if self._group.is_ending and members:  # nobody comes or goes while the ranks save
            newcomers, room = [], Counter(map(self._host, members))
        queue = sorted([*members, *newcomers], key=lambda n: not self._holds_state(n))
        for number in queue:
            room[self._host(number)] -= 1
            if room[self._host(number)] >= 0:
                chosen.append(number)
        if queue and self._holds_state(queue[0]) and not any(map(self._holds_state, chosen)):
            chosen.insert(0, queue[0])  # its slot is withdrawn, but it must hand the state on
        hosts = list(dict.fromkeys(map(self._host, chosen)))
        return sorted(chosen, key=lambda number: hosts.index(self._host(number)))

    def _consider_a_generation(self) -> None:
        expected = self._live(self._membership.members or None)
        late = [number for number in expected if not self._seeks_place(number)]
        if late:
            if len(late) < len(expected):
                self._await_workers(late)
            return
        if (self._membership.members or self._group.is_ending) and not expected:
            return
        candidates = self._candidates()
        if any(map(self._holds_state, range(len(self._workers)))) and not any(
            map(self._holds_state, candidates)
        ):
            raise ChildProcessError("every worker that held the training state is lost.")
        if len(candidates) >= self._rules.least:
            self._form(candidates)
        else:
            self._await_slots(len(candidates))

    def _form(self, members: list[int]) -> None:
        resets, limit = self._membership.generation, self._rules.reset_limit
        if limit is not None and resets > limit:
            raise ChildProcessError(f"the job needs reset {resets}, past --reset-limit {limit}.")
        self._dismissed += [n for n in self._live() if self._seeks_place(n) and n not in members]
        generation = {launch.GENERATION: str(resets + 1)}
        hosts = list(map(self._host, members))
        places = [{**p, **generation} for p in self._group.places(hosts, resets + 1)]
        self._membership = Membership(
            members, [], resets + 1, places, lost_coordinators=self._group.lost_coordinators
        )
        self._waits, self._told = {}, set()
        if resets:
            self._say(f"going on with {len(members)} ranks: workers {_listing(members)}.")

    def _await_workers(self, late: list[int]) -> None:
        waited, (report, shutdown) = self._waited("workers"), self._stall_limits
        if waited > report:
            self._tell_once(f"waiting for workers {_listing(late)} to reach init() or a commit.")
        if waited > shutdown and not self._group.is_ending:
            self._tell_once(f"killing workers {_listing(late)}, at the stall shutdown time.")
            for number in late:
                self._group.signal(number, signal.SIGKILL)

    def _await_slots(self, have: int) -> None:
        rules, started = self._rules, bool(self._workers)
        if started and not self._live() and not (rules.cooldown or rules.discovery):
            raise ChildProcessError("every worker ended before the job could start.")
        shortage = f"{have} workers are ready, fewer than --min-np {rules.least}"
        if self._group.is_ending:
            raise ChildProcessError(f"{shortage}, and the job is ending.")
        if self._connecting or not self._slots.are_known():
            return
        if not started:
            slots = sum(self._slots.usable().values())
            shortage = f"there are {slots} slots, and the job needs {self._first_size()} to start"
        if self._waited("slots") > rules.timeout:
            raise TimeoutError(f"{shortage}, after {rules.timeout:g} s (--elastic-timeout).")
        self._tell_once(f"{shortage}. Waiting up to {rules.timeout:g} s for more.")

    def _waited(self, cause: str) -> float:
        return time.monotonic() - self._waits.setdefault(cause, time.monotonic())

    def _tell_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._say(text)


def _listing(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers))
