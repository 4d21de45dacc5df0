"""Runs a job to its end, and says who is to blame if it fails."""

from __future__ import annotations

import signal
import time
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import NamedTuple

from hvdbind.contract.ledger import LEFT, Notice
from hvdbind.runner.crew import Crew, Worker
from hvdbind.runner.elastic import ElasticJob
from hvdbind.runner.hosts import HERE, assign
from hvdbind.runner.plan import Plan

EXPLAIN_SECONDS = 1.0  # for the other ranks to notice a failure and end by themselves


class Interrupted(BaseException):
    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


class Failure(NamedTuple):
    worker: Worker
    exit_code: int
    message: str


class Ending(NamedTuple):
    members: list[Worker]  # in order of rank
    failure: Failure | None


def supervise(plan: Plan, files: Mapping[str, bytes]) -> Ending:
    with closing(Crew(plan, files)) as crew:
        try:
            members = ElasticJob(crew, plan).run() if plan.elasticity else _run(crew, plan)
        except (Interrupted, KeyboardInterrupt) as interruption:
            crew.stop(getattr(interruption, "signal", signal.SIGINT))
            raise
        except OSError:
            crew.stop(signal.SIGTERM)
            raise
        failed = [number for number in members if crew.workers[number].status]
        crew.stop(signal.SIGTERM)
    return Ending([crew.workers[number] for number in members], _blame(crew, failed, members))


def _run(crew: Crew, plan: Plan) -> list[int]:
    hosts, ranks = assign(plan.hosts, plan.size), list(range(plan.size))
    places = crew.places(hosts)
    crew.post(Notice(ranks, []))
    stations = [crew.station(host) for host in hosts]
    while not all(station.cores for station in stations):
        crew.poll()
        if problem := next(filter(None, (station.problem for station in stations)), None):
            raise ConnectionError(problem)
    for station, variables in zip(stations, places):
        crew.start(station, variables, hosts.count(station.name))
    give_up = float("inf")
    while len(crew.exited()) < plan.size and time.monotonic() < give_up:
        crew.poll()
        crew.post(Notice(ranks, crew.exited()))
        if any(worker.status for worker in crew.workers):
            give_up = min(give_up, time.monotonic() + EXPLAIN_SECONDS)
    return ranks


def _blame(crew: Crew, failed: Iterable[int], members: list[int]) -> Failure | None:
    def order(number: int) -> tuple[int, int]:
        return crew.workers[number].entries.get(LEFT, 0), crew.workers[number].ended or 0

    if (first := min(failed, key=order, default=None)) is None:
        return None
    worker = crew.workers[first]
    status = worker.status or 1
    where = "" if worker.station.name == HERE else f" on {worker.station.name}"
    message = f"rank {members.index(first)}{where} failed first: {worker.fate()}"
    if crew.relay.last_to_complain != first and (words := crew.relay.last_words(first)):
        message += f" It said:\n{words}"
    return Failure(worker, status if status > 0 else 128 - status, message)
