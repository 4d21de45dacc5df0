"""One job at a time, whose ranks run the tests that they are sent."""

import socket
import subprocess
import sys
import time
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

import pytest

from harness.forks import forked, preloaded
from harness.programs import TIME_LIMIT, VARIANTS, environment, kill_tree, launcher

STRAGGLER_SECONDS = 2  # after a failure, for the other ranks to say how they fared
# Whether a rank reduces gradients during the backward pass. Its cores decide that outside tests.
OVERLAPS = {"late": lambda rank: False, "early": lambda rank: True, "mixed": lambda rank: rank % 2}


class Plan(NamedTuple):
    framework: str
    engine: str
    layout: str  # "3", or "2+1" for two hosts

    @property
    def size(self):
        return sum(map(int, self.layout.split("+")))

    def __str__(self):
        return "-".join(self)


class SharedJob:
    def __init__(self, folders):
        self._folders = folders
        self._plan = None
        self._ranks = []

    def following(self, plan, network):
        if plan != self._plan:
            self.end()
            self._start(plan, network)
        return self

    def _start(self, plan, network):
        folder = self._folders.mktemp("job")  # private, so only this user's pickles arrive
        self._log = folder / "log"
        with socket.socket(socket.AF_UNIX) as door, self._log.open("w") as log:
            door.bind(str(folder / "door"))
            door.listen()
            door.settimeout(0.2)
            program = [sys.executable, "-m", "harness.rank", *plan]
            command = [*launcher(plan.engine, plan.layout, network), *program]
            variables = environment(**VARIANTS.get(plan.framework, {}))
            if plan.engine == "shm":
                # Forks have the same hashes and addresses, which would hide an order that
                # depends on them. So one rank has a Python of its own.
                variables["FRESH_RANK"] = "1"
            self._process = subprocess.Popen(
                forked(command, preloaded(plan.framework, plan.engine), variables),
                cwd=folder,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            self._plan, deadline = plan, time.monotonic() + TIME_LIMIT
            while len(self._ranks) < plan.size:
                try:
                    self._ranks.append(Connection(door.accept()[0].detach()))
                except socket.timeout:
                    if self._process.poll() is not None or time.monotonic() > deadline:
                        self._fail(["The job did not start."])

    def run(self, path, function, params):
        for rank in self._ranks:
            rank.send((str(path), function, params))
        busy, problems, deadline = list(self._ranks), [], time.monotonic() + TIME_LIMIT
        while busy and (ready := wait(busy, deadline - time.monotonic())):
            for rank in ready:
                busy.remove(rank)
                try:
                    outcome, text = rank.recv()
                except (EOFError, ConnectionError):
                    outcome, text = "fail", "A rank died."
                if outcome == "fail":
                    problems.append(text)
                    deadline = min(deadline, time.monotonic() + STRAGGLER_SECONDS)
        if busy or problems:
            self._fail([*problems, f"Ranks that did not finish: {len(busy)}."])
        if outcome == "skip":
            pytest.skip(text)

    def _fail(self, problems):
        """The ranks may be out of step now, so the next test gets a new job."""
        kill_tree(self._process)
        self._plan, self._ranks = None, []
        pytest.fail("\n".join([*problems, self._log.read_text()[-3000:]]), pytrace=False)

    def end(self):
        if self._plan is None:
            return
        for rank in self._ranks:
            rank.close()
        self._plan, self._ranks = None, []
        try:
            assert self._process.wait(TIME_LIMIT) == 0, self._log.read_text()[-3000:]
        finally:
            kill_tree(self._process)
