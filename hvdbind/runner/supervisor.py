"""Runs a job to its end, and says who is to blame if it fails."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import Callable, NamedTuple

from hvdbind.bootstrap import settings
from hvdbind.bootstrap.worker_events import DISAGREES, JOINED, LEFT, Membership
from hvdbind.runner import torch_variables
from hvdbind.runner.backend import Agent, Backend
from hvdbind.runner.elastic_job import ElasticJob
from hvdbind.runner.hosts import HERE, assign
from hvdbind.runner.plan import Plan
from hvdbind.runner.signals import Signals
from hvdbind.runner.ssh import Ssh
from hvdbind.runner.torch_variables import ADDRESS
from hvdbind.runner.worker_group import Worker, WorkerGroup

EXPLAIN_SECONDS = 1.0  # for the other ranks to notice a failure and end by themselves


class Failure(NamedTuple):
    worker: Worker
    exit_code: int
    message: str


class Ending(NamedTuple):
    members: list[Worker]  # in order of rank
    failure: Failure | None


def supervise(
    plan: Plan,
    files: Mapping[str, bytes],
    backend: Backend | None = None,
    hosts: Sequence[str] = (),
) -> Ending:
    """`hosts` has that of each rank, if the back end has chosen them.

    A signal that ends the job is raised again in this process, once the ranks have ended.
    """
    backend = backend or Ssh(plan)
    with Signals() as signals, closing(WorkerGroup(plan, files, signals, backend)) as group:
        try:
            if plan.elasticity:
                members = ElasticJob(group, plan).run()
            else:
                members = _run(group, plan, list(hosts) or assign(plan.hosts, plan.size))
            failed = [number for number in members if group.workers[number].status]
            if settings.is_as_torch(plan.environment) and not group.is_ending:
                _mention_unused_backend(group)
        finally:
            group.stop()
    if group.relay.is_broken() and not signals.ending:
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))
    if not members:
        raise InterruptedError("a signal ended the job before it had started.")
    return Ending([group.workers[number] for number in members], _blame(group, failed, members))


def _run(group: WorkerGroup, plan: Plan, hosts: list[str]) -> list[int]:
    ranks = list(range(len(hosts)))
    places = group.places(hosts)
    group.post(Membership(ranks, []))
    agents = [group.agent(host) for host in hosts]
    _await(group, agents, lambda: all(agent.cores for agent in agents))
    first_host = places[0]["HOROVOD_HOSTNAME"]
    common = _for_torch(group, plan, agents, first_host) if plan.for_torch else {}
    if group.is_ending:
        return []
    for agent, variables in zip(agents, places):
        group.start(agent, {**common, **variables}, hosts.count(agent.name))
    give_up = float("inf")
    while len(group.exited()) < len(hosts) and not group.is_out_of_time:
        if time.monotonic() > give_up and not group.is_ending:
            break
        group.poll()
        group.post(Membership(ranks, group.exited()))
        if any(worker.status for worker in group.workers):
            give_up = min(give_up, time.monotonic() + EXPLAIN_SECONDS)
    return ranks


def _await(group: WorkerGroup, agents: list[Agent], have_answered: Callable[[], object]) -> None:
    """Also returns if a signal ends the job."""
    while not (have_answered() or group.is_ending):
        group.poll()
        problem = next(filter(None, (agent.problem for agent in agents)), None)
        if problem and not group.is_ending:
            raise ConnectionError(problem)


def _for_torch(group: WorkerGroup, plan: Plan, agents: list[Agent], name: str) -> dict[str, str]:
    """The variables that all ranks share. `name` is that of rank 0's host."""
    first, *others = dict.fromkeys(agents)
    peer = next(filter(None, (agent.address for agent in others)), "")
    first.reserve_store(peer, settings.interfaces(plan.environment))
    _await(group, agents, lambda: first.site)
    if not first.site:
        return {}
    outward = first.site.address or first.address or name
    variables = torch_variables.of_job(plan.environment, first.site.port)
    variables[ADDRESS] = torch_variables.address(plan.environment, outward, one_host=not others)
    return group.unless_assigned(variables)


def _mention_unused_backend(group: WorkerGroup) -> None:
    """A Python that has started without our hook cannot say so itself."""
    if all(worker.status == 0 and JOINED not in worker.entries for worker in group.workers):
        group.relay.say(
            "--as-torch had no effect on the ranks themselves, as none has used hvdbind. If they "
            "did call init_process_group, their Python started without our hook: leave out -S, "
            "and install hvdbind for it with pip, without --editable or --target."
        )


def _blame(group: WorkerGroup, failed: Iterable[int], members: list[int]) -> Failure | None:
    def order(number: int) -> tuple[int, int]:
        return group.workers[number].entries.get(LEFT, 0), group.workers[number].ended or 0

    if (first := min(failed, key=order, default=None)) is None:
        return None
    worker = group.workers[first]
    status = worker.status or 1
    where = "" if worker.agent.name == HERE else f" on {worker.agent.name}"
    message = f"rank {members.index(first)}{where} failed first: {worker.fate()}"
    if said := next(filter(None, (each.entries.get(DISAGREES) for each in group.workers)), None):
        message += f" {said}"
    if group.relay.last_to_complain != first and (words := group.relay.last_words(first)):
        message += f" It said:\n{words}"
    return Failure(worker, status if status > 0 else 128 - status, message)
