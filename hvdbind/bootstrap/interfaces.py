"""This host's identity, its network interfaces and their addresses."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence
from ipaddress import ip_address
from pathlib import Path

import psutil

LOOPBACK = "127.0.0.1"


def this_host() -> str:
    """Equal for the processes that can meet in shared memory, whatever their hosts are called."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()} {boot} {os.stat('/proc/self/ns/net').st_ino} {os.geteuid()}"


def is_loopback(address: str) -> bool:
    return ip_address(address).is_loopback


def interfaces() -> dict[str, str]:
    """Those that are up, each with its best address. It is IPv4 where the interface has both."""
    stats = psutil.net_if_stats()
    best = {}
    for name, entries in psutil.net_if_addrs().items():
        ipv4, ipv6 = (
            [ip_address(entry.address) for entry in entries if entry.family == family]
            for family in (socket.AF_INET, socket.AF_INET6)
        )
        # A link-local IPv6 address is of no use without the name of the peer's own interface.
        usable = ipv4 + [address for address in ipv6 if not address.is_link_local]
        if usable and (name not in stats or stats[name].isup):
            best[name] = str(min(usable, key=lambda address: address.is_link_local))
    return best


def addresses(wanted: Sequence[str], one_host: bool = False) -> list[str]:
    """Those of the `wanted` interfaces that this host has, or else all that peers may reach."""
    known = interfaces()
    if not wanted:
        outward = [address for address in known.values() if not is_loopback(address)]
        return [known.get("lo", LOOPBACK)] if one_host or not outward else outward
    if not (found := [known[name] for name in wanted if name in known]):
        raise ValueError(
            f"{socket.gethostname()} has no network interface {' or '.join(wanted)} with an "
            f"address, only {', '.join(known)}. Correct --network-interface or HOROVOD_GLOO_IFACE."
        )
    return found
