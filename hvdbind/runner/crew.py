"""A job's processes, on whichever hosts, and the means to see that all of them end."""

from __future__ import annotations

import base64
import itertools
import json
import os
import secrets
import selectors
import shlex
import signal
import subprocess
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hvdbind.contract import launch, settings
from hvdbind.contract.ledger import JOINED, LEFT, Notice
from hvdbind.contract.placement import rank_variables
from hvdbind.hub.interfaces import addresses
from hvdbind.hub.process import HubProcess
from hvdbind.runner.environment import thread_limits
from hvdbind.runner.hosts import HERE
from hvdbind.runner.output import Relay
from hvdbind.runner.plan import Plan
from hvdbind.runner.station import Station

POLL_SECONDS = 0.02
STOP_SECONDS = 2.0  # between asking a rank to stop and killing it
CLOSING_SECONDS = 0.5
CUT_OFF = 255  # the status of a rank whose host is lost, as ssh has it


@dataclass
class Worker:
    station: Station
    status: int | None = None  # negative for a signal
    outcome: bytes | None = None  # of `hvdbind.run`
    entries: dict[str, Any] = field(default_factory=dict)  # its latest of each kind
    ended: int | None = None  # when it left the job or else exited, as a count of events

    def fate(self) -> str:
        if self.status == CUT_OFF and self.station.problem:
            return f"hvdrun {self.station.problem}"
        if self.status and self.status < 0:
            return f"it was ended by signal {-self.status} ({signal.strsignal(-self.status)})."
        return f"it exited with status {self.status}."


class Crew:
    def __init__(self, plan: Plan, files: Mapping[str, bytes]) -> None:
        """Each host's folder gets the `files`."""
        self.workers: list[Worker] = []
        self.relay = Relay(plan.size, plan.log_folder, plan.timestamps)
        self._plan = plan
        self._files = dict(files)
        self._stations: dict[str, Station] = {}
        self._selector = selectors.PollSelector()
        self._events = itertools.count()
        self._job = {launch.JOB: secrets.token_hex(16)}
        self._hubs: dict[bool, HubProcess] = {}  # by whether it listens to this host alone

    def places(self, hosts: list[str]) -> list[dict[str, str]]:
        """The variables of ranks on these hosts, with those of a hub if they need one."""
        needs_hub = len(set(hosts)) > 1 or self._plan.engine == "gloo"
        hub = self._hub(set(hosts) == {HERE}).address.variables() if needs_hub else {}
        return [{**variables, **hub} for variables in rank_variables(hosts)]

    def _hub(self, only_here: bool) -> HubProcess:
        if only_here not in self._hubs:
            environment = self._plan.environment
            listening = addresses(settings.interfaces(environment), only_here)
            self._hubs[only_here] = HubProcess(listening, settings.link_seconds(environment))
            self._trace(f"the hub listens at {self._hubs[only_here].address.endpoints}")
        return self._hubs[only_here]

    def station(self, host: str) -> Station:
        """Connects, unless it has already. Ranks can start once its cores are known."""
        if host not in self._stations:
            station = self._stations[host] = Station(host, self._plan)
            self._selector.register(station, selectors.EVENT_READ)
            self._trace(f"starting an agent on {host}: {shlex.join(station.command)}")
        return self._stations[host]

    def start(self, station: Station, variables: Mapping[str, str], ranks_there: int) -> int:
        number = len(self.workers)
        self.workers.append(Worker(station))
        self.relay.add(number)
        limits = thread_limits(self._plan.environment, station.cores or 1, ranks_there)
        variables = {**station.variables, **limits, **self._job, **variables}
        stdin = subprocess.DEVNULL if number else station.stdin
        station.order("start", number, self._plan.command, variables, os.getcwd(), stdin)
        self._trace(f"starting rank {number} on {station.name}")
        return number

    def post(self, notice: Notice) -> None:
        content = json.dumps(notice).encode()
        if content != self._files.get("notice"):
            self._files["notice"] = content
            for station in self._stations.values():
                if station.cores:
                    station.put("notice", content)

    def exited(self) -> list[int]:
        return [number for number, worker in enumerate(self.workers) if worker.status is not None]

    def poll(self) -> None:
        for key, _ in self._selector.select(POLL_SECONDS):
            station: Any = key.fileobj
            for kind, *details in station.events():
                getattr(self, f"_on_{kind}")(station, *details)
        for station in list(self._stations.values()):
            station.check_start()
            if station.problem:
                self._lose(station)
        self.relay.release()

    def _on_ready(self, station: Station, cores: int) -> None:
        station.cores = cores
        for name, content in self._files.items():
            station.put(name, content)

    def _on_output(self, _: Station, number: int, stream: int, text: str) -> None:
        self.relay.feed(number, stream, text.encode("latin-1"))

    def _on_entry(self, _: Station, number: int, event: str, detail: Any) -> None:
        worker = self.workers[number]
        worker.entries[event] = detail
        if event == LEFT:
            worker.ended = next(self._events)
        elif event == JOINED:
            worker.ended, worker.entries[LEFT] = None, 0

    def _on_exited(self, _: Station, number: int, status: int, outcome: str | None) -> None:
        worker = self.workers[number]
        worker.status = status
        worker.outcome = None if outcome is None else base64.b64decode(outcome)
        worker.ended = next(self._events) if worker.ended is None else worker.ended

    def _lose(self, station: Station) -> None:
        self._selector.unregister(station)
        del self._stations[station.name]
        station.dismiss()
        station.reap(deadline=0)
        for number, worker in enumerate(self.workers):
            if worker.station is station and worker.status is None:
                self._on_exited(station, number, CUT_OFF, None)

    def wait(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while len(self.exited()) < len(self.workers) and time.monotonic() < end:
            self.poll()

    def signal(self, number: int, *signals: int) -> None:
        for each in signals:
            self.workers[number].station.order("signal", number, each)

    def stop(self, first_signal: int) -> None:
        for number in range(len(self.workers)):
            self.signal(number, first_signal, signal.SIGCONT)  # or a stopped one could not act
        self.wait(STOP_SECONDS)

    def close(self) -> None:
        for station in self._stations.values():
            station.dismiss()
        deadline = time.monotonic() + CLOSING_SECONDS
        for station in self._stations.values():
            station.reap(deadline)
        for hub in self._hubs.values():
            hub.stop()
        self.relay.finish()

    def _trace(self, text: str) -> None:
        if self._plan.verbose:
            self.relay.say(text)
