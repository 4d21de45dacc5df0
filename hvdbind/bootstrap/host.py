"""What this host and this process have: cores, network interfaces, libraries and descriptors.

It also tells whether the process is ending because of an exception.
"""

from __future__ import annotations

import importlib.util
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")

LOOPBACK = "127.0.0.1"

LIBRARY_REMEDY = (
    "The lightest way to span hosts is `pip install mpi4py mpich` on each of them. Elastic jobs, "
    "Ray and Spark need Gloo, and so the CPU build of torch 2.1 or later, whatever you train with."
)


_PROGRAM_FRAMES = ("<module>", "_run_module_as_main")


def usable_cores() -> int:
    """Those that this process may run on, or fewer under a CPU quota, which is rounded down."""
    return max(1, min([len(os.sched_getaffinity(0)), *_quotas()]))


def is_under_quota() -> bool:
    """Whether a library that counts the cores by itself would find too many."""
    return usable_cores() < len(os.sched_getaffinity(0))


def _quotas() -> Iterator[int]:
    """The CPU quotas of our cgroup and of its ancestors, each of which limits us."""
    for group in _cgroups(""):
        yield from _quota(group / "cpu.max")  # cgroup v2
    for group in _cgroups("cpu"):
        yield from _quota(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")  # v1


def _cgroups(controller: str) -> list[Path]:
    """Up to the root, which is where a container sees its own group."""
    own = Path()
    with suppress(OSError, ValueError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(path.lstrip("/"))
    return [CGROUPS / controller / group for group in (own, *own.parents)]


def _quota(*files: Path) -> Iterator[int]:
    """The files hold a time and a period. A time of "max" or -1 means no quota."""
    with suppress(OSError, ValueError):
        time, period = (int(word) for file in files for word in file.read_text().split())
        if time > 0 and period > 0:
            yield time // period


def this_host() -> str:
    """Equal for the processes that can meet in shared memory, whatever their hosts are called."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()} {boot} {os.stat('/proc/self/ns/net').st_ino} {os.geteuid()}"


def is_loopback(address: str) -> bool:
    return ip_address(address).is_loopback


def is_loopback_name(name: str) -> bool:
    """Takes a host's name or its address, and asks no resolver."""
    with suppress(ValueError):
        return is_loopback(name)
    return name.lower().partition(".")[0] in ("localhost", "ip6-localhost")


def interfaces() -> dict[str, str]:
    """The network interfaces that are up, each with its best address.

    It is IPv4 where the interface has both.
    """
    import psutil  # so that the rest of this module needs only the standard library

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


def has_gloo() -> bool:
    """Gloo comes with torch, which is not loaded to find out."""
    return bool(importlib.util.find_spec("torch"))


def fill_standard_descriptors() -> None:
    """Keeps our files and sockets off the descriptors of standard input, output and error.

    A new file takes the lowest free number. If that were 2, a library's next warning would be
    written into the job's shared memory, or into a connection. So this opens the null device on
    those that are closed. Call it before opening anything that lasts.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)  # so that children are safe too
    os.close(descriptor)


def is_failing() -> bool:
    """Whether this process is ending because of an exception.

    `sys.last_value` alone does not say so: a console, a debugger, a notebook or pytest leaves
    it set after an exception that it handled. The frame that the exception reached last does.
    """
    traceback = getattr(getattr(sys, "last_value", None), "__traceback__", None)
    if traceback is None:
        return False
    frame = traceback.tb_frame
    if frame.f_globals.get("__package__") == "hvdbind.runner":
        return True  # a worker of `hvdbind.run` catches it only to send it to the caller
    uncaught = frame.f_back is None and frame.f_code.co_name in _PROGRAM_FRAMES
    return uncaught and not _prompt_followed(frame.f_code.co_filename)


def _prompt_followed(filename: str) -> bool:
    """Python's own prompt goes on after an uncaught exception, as it does under `python -i`."""
    asked = sys.flags.interactive or sys.flags.inspect
    return hasattr(sys, "ps1") and bool(asked or filename.startswith("<stdin"))
