"""Lists of hosts, as in `a:2,[fd00::2]:2`, a host file or an LSF allocation."""

from __future__ import annotations

import codecs
import ipaddress
import itertools
import re
import socket
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import psutil

from hvdbind.bootstrap.host import is_loopback_name

HERE = "localhost"

MOST_SLOTS_PER_HOST = 10_000
MOST_SLOTS = 1_000_000
MOST_ENTRIES = 50_000  # that differ from each other
MOST_ENTRY_LENGTH = 1_000
MOST_LIST_BYTES = 4 << 20

# A name cannot start with a hyphen, which ssh would take for an option.
_ENTRY = re.compile(
    r"""
    (?P<user> \w[\w.@-]*@ )?
    (?: (?P<name> \w[\w.-]* ) | \[ (?P<bracketed> [\w:.%-]+ ) \] | (?P<bare> [\w:.%-]+ ) )
    (?: (?: \s*:\s* | \s+slots\s*=\s* ) (?P<slots> \d+ ) )?
    (?: \s+max[-_]slots\s*=\s*\d+ )?
    """,
    re.IGNORECASE | re.VERBOSE,
)


class Host(NamedTuple):
    name: str
    slots: int

    @property
    def place(self) -> str:
        """One name for all the names of this machine."""
        return HERE if _is_here(self.name) else self.name

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.name

    def __str__(self) -> str:
        user, at, address = self.name.rpartition("@")
        return (
            f"{user}{at}[{address}]:{self.slots}" if self.is_ipv6 else f"{self.name}:{self.slots}"
        )


def read_hosts(path: str) -> list[Host]:
    with open(path, "rb") as file:
        return decode_hosts(file.read(MOST_LIST_BYTES + 1))


def decode_hosts(data: bytes, default_slots: int = 1) -> list[Host]:
    """Takes the start of a file or of a script's output, one byte past the limit."""
    if len(data) > MOST_LIST_BYTES:
        raise ValueError(
            f"The list of hosts is longer than the limit of {MOST_LIST_BYTES >> 20} MiB."
        )
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes
    return parse_hosts(data.decode("utf-16" if utf16 else "utf-8-sig", "replace"), default_slots)


def parse_hosts(text: str, default_slots: int = 1) -> list[Host]:
    """Takes `host:4`, `host slots=4` and a bare host, with `#` comments. Repeats add up."""
    entries = Counter(re.sub(r"#[^\r\n]*", "", text).replace(",", "\n").splitlines())
    if len(entries) > MOST_ENTRIES:
        raise ValueError(f"The list of hosts has more than the limit of {MOST_ENTRIES:,} hosts.")
    slots: Counter[str] = Counter()
    for line, repeats in entries.items():
        if not (entry := line.strip()):
            continue
        host = _parse_entry(entry, default_slots)
        slots[host.name] += host.slots * repeats
    return _within_limits([Host(*entry) for entry in slots.items()])


def _parse_entry(entry: str, default_slots: int) -> Host:
    if len(entry) <= MOST_ENTRY_LENGTH and (found := _ENTRY.fullmatch(entry)):
        with suppress(ValueError):
            name = found["name"] or ipaddress.IPv6Address(found["bracketed"] or found["bare"])
            return Host(f"{found['user'] or ''}{name}", int(found["slots"] or default_slots))
    raise ValueError(
        f"Cannot read the host {entry[:80]!r}. Write `host:4` or `host slots=4`, and an IPv6 "
        "address as in `[fd00::1]:4`."
    )


def _within_limits(hosts: list[Host]) -> list[Host]:
    for host in hosts:
        if host.slots > MOST_SLOTS_PER_HOST:
            raise ValueError(
                f"{host.name} has {host.slots} slots, past the limit of {MOST_SLOTS_PER_HOST:,} "
                "for one host. Give it one slot for each rank that it should run."
            )
    if (total := sum(host.slots for host in hosts)) > MOST_SLOTS:
        raise ValueError(f"The hosts have {total} slots, past the limit of {MOST_SLOTS:,}.")
    return hosts


def only_here(slots: int) -> list[Host]:
    return _within_limits([Host(HERE, slots)])


def slots_of(hosts: list[Host]) -> Counter[str]:
    """The number of slots at each place."""
    slots: Counter[str] = Counter()
    for host in hosts:
        slots[host.place] += host.slots
    return +slots


def assign(hosts: list[Host], size: int) -> list[str]:
    """The place of each rank."""
    if (total := sum(host.slots for host in hosts)) < size:
        listed = ", ".join([*map(str, hosts[:8]), *["..."] * (len(hosts) > 8)])
        raise ValueError(
            f"{size} ranks need more than the {total} slots of "
            f"{listed or 'an empty list of hosts'}. Add slots, or lower -np."
        )
    return list(itertools.islice(slots_of(hosts).elements(), size))


def own_name(hosts: list[Host], is_whole_job: bool) -> str:
    """The name by which the ranks of other hosts know this one."""
    names = [host.name for host in hosts if host.place == HERE]
    if is_whole_job and names and len(names) == len(hosts):
        return names[0]
    return next((name for name in names if not is_loopback_name(name)), socket.gethostname())


def own_addresses() -> dict[str, str]:
    """Each address of this host, with the name of its interface."""
    return {
        address.address: interface
        for interface, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family in (socket.AF_INET, socket.AF_INET6)
    }


@cache
def _is_here(name: str) -> bool:
    if name.lower() in (HERE, socket.gethostname().lower()):
        return True
    with suppress(OSError, UnicodeError):  # ssh may know a name that the resolver does not
        found = {
            socket.getnameinfo(endpoint, socket.NI_NUMERICHOST)[0]
            for *_, endpoint in socket.getaddrinfo(name, None)
        }
        return any(map(is_loopback_name, found)) or not found.isdisjoint(own_addresses())
    return False


# The hosts of an LSF allocation, from the variables that LSF gives a job.


def allocated_hosts(environment: Mapping[str, str], size: int | None) -> list[Host]:
    """With a slot for each GPU, unless there are none or `size` needs more. Empty outside LSF."""
    hosts = _with_slots(environment)
    if not (hosts and (gpus := _gpus_here(environment))):
        return hosts
    # LSF names only the first host's GPUs. It gives them by the host, or else by the slot.
    if re.search(r"ngpus_physical=[\d.]+/task", environment.get("LSB_EFFECTIVE_RSRCREQ", "")):
        by_gpu = [Host(name, slots * gpus // hosts[0].slots) for name, slots in hosts]
    else:
        by_gpu = [Host(name, gpus) for name, _ in hosts]
    return by_gpu if sum(host.slots for host in by_gpu) >= (size or 0) else hosts


def _with_slots(environment: Mapping[str, str]) -> list[Host]:
    if words := environment.get("LSB_MCPU_HOSTS", "").split():
        if len(words) % 2 or not all(word.isdecimal() and int(word) for word in words[1::2]):
            raise ValueError(
                "LSB_MCPU_HOSTS must alternate hosts and their slots, as in `a 4 b 4`. "
                "Correct it, or give the hosts with -H."
            )
        return parse_hosts(",".join(map(":".join, zip(words[::2], words[1::2]))))
    if path := environment.get("LSB_DJOB_HOSTFILE"):
        return read_hosts(path)
    return parse_hosts(",".join(environment.get("LSB_HOSTS", "").split()))


def _gpus_here(environment: Mapping[str, str]) -> int:
    listed = environment.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return sum(bool(re.match(r"\s*(\d|GPU-|MIG-)", device)) for device in listed)
