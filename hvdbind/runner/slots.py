"""Which slots an elastic job may use: those that are on offer, less those that have failed."""

from __future__ import annotations

import math
import subprocess
import threading
import time
from collections import Counter
from typing import Callable

from hvdbind.runner.hosts import parse_hosts, slots_of
from hvdbind.runner.plan import Elasticity, Plan

DISCOVERY_SECONDS = 1.0


class Slots:
    def __init__(self, plan: Plan, rules: Elasticity, say: Callable[[str], None]) -> None:
        self._plan, self._rules, self._say = plan, rules, say
        self._bans: dict[str, list[float]] = {}  # when each failure on a host is forgiven
        self._offered = self._discover() if rules.discovery_script else slots_of(plan.hosts)
        self._problem = self._problem_told = ""
        self._closed = threading.Event()
        if rules.discovery_script:
            threading.Thread(target=self._keep_discovering, daemon=True).start()

    def offered(self) -> Counter[str]:
        if self._problem not in ("", self._problem_told):
            self._say(f"{self._problem} The last list of hosts stands.")
        self._problem_told = self._problem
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
        self._closed.set()

    def _keep_discovering(self) -> None:
        while not self._closed.wait(DISCOVERY_SECONDS):
            try:
                self._offered, self._problem = self._discover(), ""
            except ValueError as error:
                self._problem = str(error)

    def _discover(self) -> list[str]:
        """As in Horovod, the script is a command for the shell."""
        try:
            listed = subprocess.check_output(
                str(self._rules.discovery_script),
                shell=True,
                stdin=subprocess.DEVNULL,
                timeout=self._plan.start_timeout,
                encoding="utf-8-sig",
            )
            return slots_of(parse_hosts(listed, self._rules.slots_per_host))
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            raise ValueError(f"--host-discovery-script failed: {error}") from None
