"""Runs a job to its end, and says who is to blame if it fails."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

from hvdbind.bootstrap.worker_events import DISAGREES, LEFT, Membership
from hvdbind.runner.backend import Backend
from hvdbind.runner.elastic_job import ElasticJob
from hvdbind.runner.hosts import HERE, assign
from hvdbind.runner.plan import Plan
from hvdbind.runner.signals import Signals
from hvdbind.runner.ssh import Ssh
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
                members = _run(group, list(hosts) or assign(plan.hosts, plan.size))
            failed = [number for number in members if group.workers[number].status]
        finally:
            group.stop()
    if group.relay.is_broken() and not signals.ending:
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))
    if not members:
        raise InterruptedError("a signal ended the job before it had started.")
    return Ending([group.workers[number] for number in members], _blame(group, failed, members))


def _run(group: WorkerGroup, hosts: list[str]) -> list[int]:
    ranks = list(range(len(hosts)))
    places = group.places(hosts)
    group.post(Membership(ranks, []))
    agents = [group.agent(host) for host in hosts]
    while not all(agent.cores for agent in agents):
        group.poll()
        if group.is_ending:
            return []
        if problem := next(filter(None, (agent.problem for agent in agents)), None):
            raise ConnectionError(problem)
    for agent, variables in zip(agents, places):
        group.start(agent, variables, hosts.count(agent.name))
    give_up = float("inf")
    while len(group.exited()) < len(hosts) and not group.is_out_of_time:
        if time.monotonic() > give_up and not group.is_ending:
            break
        group.poll()
        group.post(Membership(ranks, group.exited()))
        if any(worker.status for worker in group.workers):
            give_up = min(give_up, time.monotonic() + EXPLAIN_SECONDS)
    return ranks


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
