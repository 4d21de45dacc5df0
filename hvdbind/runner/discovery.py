"""Finds the slots that an elastic job may use."""

from __future__ import annotations

import math
import os
import selectors
import signal
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Callable, NamedTuple

import psutil

from hvdbind.runner.hosts import MOST_LIST_BYTES, decode_hosts, own_name, slots_of
from hvdbind.runner.plan import Elasticity, Plan

# Asks for an elastic job's slots again and again. Nothing of a script is left behind.

DISCOVERY_SECONDS = 1.0
POLL_SECONDS = 0.02

# As in Horovod, the script is a command for the shell. The job in the background kills the whole
# group when its input ends, which it does even if hvdrun is killed.
_GUARDED = """
exec 3<&0 </dev/null
{ read _ <&3; kill -s KILL 0; } >/dev/null &
/bin/sh -c "$1" 3<&-
status=$?
kill -s KILL $!
wait $! 2>/dev/null
exit $status
"""


class Finding(NamedTuple):
    slots: Counter[str] | None = None  # of the last run that worked
    own_name: str = ""  # this host's, in that run's list
    problem: str = ""  # of the last run


class Discovery:
    def __init__(
        self, source: str | Callable[[], Mapping[str, int]], slots_per_host: int, timeout: float
    ) -> None:
        self.latest = Finding()
        self._source = source
        self._slots_per_host = slots_per_host
        self._timeout = timeout
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._repeat, name="hvdbind discovery", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join(DISCOVERY_SECONDS)  # it may be waiting for a name server

    def _repeat(self) -> None:
        while not self._closed.is_set():
            try:
                self.latest = self._find()
            except Exception as error:
                source = (
                    "The discovery of hosts"
                    if callable(self._source)
                    else "--host-discovery-script"
                )
                self.latest = self.latest._replace(problem=f"{source} failed: {error}")
            self._closed.wait(DISCOVERY_SECONDS)

    def _find(self) -> Finding:
        if callable(self._source):
            return Finding(+Counter(self._source()))
        try:
            output = run_script(self._source, self._timeout, self._closed)
        except TimeoutError as error:
            raise TimeoutError(f"{error}, which is --start-timeout.") from None
        hosts = decode_hosts(output, self._slots_per_host)
        return Finding(slots_of(hosts), own_name(hosts, is_whole_job=False))


def run_script(script: str, seconds: float, cancelled: threading.Event | None = None) -> bytes:
    """Returns what a shell command prints, or its start if that is past the limit for a list."""
    with subprocess.Popen(
        ["/bin/sh", "-c", _GUARDED, "sh", script],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as shell:
        try:
            output = _read(shell, seconds, cancelled or threading.Event())
        finally:
            _kill_all(shell.pid)
    if shell.returncode and len(output) <= MOST_LIST_BYTES:
        raise ChildProcessError(f"{script!r} exited with status {shell.returncode}.")
    return output


def _read(shell: subprocess.Popen[bytes], seconds: float, cancelled: threading.Event) -> bytes:
    """Until the script ends, though a child of it may hold the pipe for longer."""
    assert shell.stdout
    output, give_up = bytearray(), time.monotonic() + seconds
    with selectors.PollSelector() as selector:
        selector.register(shell.stdout, selectors.EVENT_READ)
        while not cancelled.is_set() and time.monotonic() < give_up:
            # It stays unreaped, so that its id is still ours when its group is killed.
            ended = os.waitid(os.P_PID, shell.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if selector.select(0 if ended else POLL_SECONDS):
                output += os.read(shell.stdout.fileno(), 1 << 20)
            if ended or len(output) > MOST_LIST_BYTES:
                return bytes(output)
    raise TimeoutError(f"it did not end in {seconds:g} s")


def _kill_all(leader: int) -> None:
    descendants = []  # some may have left the group, as `timeout` does
    with suppress(psutil.Error):
        descendants = psutil.Process(leader).children(recursive=True)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
    for process in descendants:
        with suppress(psutil.Error):
            process.kill()


# Which slots an elastic job may use: those that are on offer, less those that have failed.


class Slots:
    def __init__(self, plan: Plan, rules: Elasticity, say: Callable[[str], None]) -> None:
        self._rules, self._say = rules, say
        self._bans: dict[str, list[float]] = {}  # when each failure on a host is forgiven
        self._offered: Counter[str] | None = slots_of(plan.hosts)
        self._problem_told = ""
        self.own_name = ""  # this host's, if a script lists the hosts
        self._discovery = None
        if source := rules.discovery:
            self._offered = None
            self._discovery = Discovery(source, rules.slots_per_host, plan.start_timeout)

    def refresh(self) -> None:
        if self._discovery:
            self._offered, self.own_name, problem = self._discovery.latest
            if problem and self._offered is None:
                raise ValueError(problem)
            if problem not in ("", self._problem_told):
                self._say(f"{problem} The last list of hosts stands.")
            self._problem_told = problem

    def are_known(self) -> bool:
        """Not until a script has given its first list."""
        return self._offered is not None

    def offered(self) -> Counter[str]:
        return Counter(self._offered)

    def usable(self) -> Counter[str]:
        now = time.monotonic()
        banned = {host: sum(end > now for end in ends) for host, ends in self._bans.items()}
        return self.offered() - Counter(banned)

    def ban(self, host: str, for_good: bool = False) -> None:
        """One slot, and not its host. The cooldown doubles with each failure there."""
        ends, seconds = self._bans.setdefault(host, []), math.inf
        if self._rules.cooldown and not for_good:
            shortest, longest = self._rules.cooldown
            seconds = min(shortest * 2 ** min(len(ends), 32), longest)
        ends.append(time.monotonic() + seconds)

    def close(self) -> None:
        if self._discovery:
            self._discovery.close()
