"""Which slots an elastic job may use: those that are on offer, less those that have failed."""

from __future__ import annotations

import math
import time
from collections import Counter
from typing import Callable

from hvdbind.runner.discovery import Discovery
from hvdbind.runner.hosts import slots_of
from hvdbind.runner.plan import Elasticity, Plan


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
