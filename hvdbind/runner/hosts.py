"""Lists of hosts, as in `a:2,b:2` or a host file."""

from __future__ import annotations

import re
import socket
from collections import Counter
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from hvdbind.hub.interfaces import interfaces

HERE = "localhost"

# A name cannot start with a hyphen, which ssh would take for an option.
_ENTRY = re.compile(
    r"(\w[\w.@-]*)(?:(?:\s*:\s*|\s+slots\s*=\s*)(\d+))?(?:\s+max[-_]slots\s*=\s*\d+)?",
    re.IGNORECASE,
)


class Host(NamedTuple):
    name: str
    slots: int

    @property
    def place(self) -> str:
        """One name for all the names of this machine."""
        return HERE if _is_here(self.name) else self.name

    def __str__(self) -> str:
        return f"{self.name}:{self.slots}"


def parse_hosts(text: str, default_slots: int = 1) -> list[Host]:
    """Takes `host:4`, `host slots=4` and a bare host, with `#` comments. Repeats add up."""
    slots: Counter[str] = Counter()
    for entry in filter(None, map(str.strip, re.split(r"[,\r\n]", re.sub(r"#[^\r\n]*", "", text)))):
        if not (found := _ENTRY.fullmatch(entry)):
            raise ValueError(f"Cannot read the host {entry!r}. Write `host:4` or `host slots=4`.")
        slots[found[1]] += int(found[2] or default_slots)
    return [Host(*entry) for entry in slots.items()]


def slots_of(hosts: list[Host]) -> list[str]:
    """The place of each slot, with those of one place together."""
    slots: Counter[str] = Counter()
    for host in hosts:
        slots[host.place] += host.slots
    return list(slots.elements())


def assign(hosts: list[Host], size: int) -> list[str]:
    """The place of each rank."""
    if len(slots := slots_of(hosts)) < size:
        raise ValueError(
            f"{size} ranks need more than the {len(slots)} slots of "
            f"{', '.join(map(str, hosts)) or 'an empty list of hosts'}. Add slots, or lower -np."
        )
    return slots[:size]


@cache
def _is_here(name: str) -> bool:
    if name.lower() in (HERE, socket.gethostname().lower()):
        return True
    with suppress(OSError, UnicodeError):  # ssh may know a name that the resolver does not
        address = socket.gethostbyname(name)
        return address.startswith("127.") or address in interfaces().values()
    return False
