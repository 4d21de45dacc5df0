"""Lists of hosts, as in `a:2,b:2` or a host file."""

from __future__ import annotations

import re
import socket
from typing import NamedTuple

_ENTRY = re.compile(r"([\w.-]+)(?:(?:\s*:\s*|\s+slots\s*=\s*)(\d+))?")


class Host(NamedTuple):
    name: str
    slots: int


def parse_hosts(text: str) -> list[Host]:
    """Takes `host:4`, `host slots=4` and a bare host, which has one slot, with `#` comments."""
    hosts = []
    for entry in filter(None, map(str.strip, re.split(r"[,\r\n]", re.sub(r"#[^\r\n]*", "", text)))):
        if not (found := _ENTRY.fullmatch(entry)):
            raise ValueError(f"Cannot read the host {entry!r}. Write `host:4` or `host slots=4`.")
        hosts.append(Host(found[1], int(found[2] or 1)))
    return hosts


def check_local(hosts: list[Host], size: int) -> None:
    here = ("localhost", "127.0.0.1", socket.gethostname().lower())
    if others := [host.name for host in hosts if host.name.lower() not in here]:
        raise NotImplementedError(
            f"hvdbind starts ranks on this host only, not on {', '.join(others)}. "
            "Across hosts, use horovodrun or mpirun with a working Horovod."
        )
    if (slots := sum(host.slots for host in hosts)) < size:
        raise ValueError(f"{size} ranks need more than the {slots} slots that the hosts have.")
