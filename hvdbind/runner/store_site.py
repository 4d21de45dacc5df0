"""Finds where rank 0 can open torch's store. This runs on rank 0's host.

As a script it prints that site, for the arguments PEER INTERFACE... It uses only the standard
library, since an agent imports it.
"""

from __future__ import annotations

import fcntl
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_address
from typing import NamedTuple

USUAL_PORT = 29500  # torchrun's, for when no host can be asked
SIOCGIFADDR = 0x8915


class Site(NamedTuple):
    address: str  # for other hosts; empty if none is known
    port: int
    hostname: str


@contextmanager
def reserved(peer: str, interfaces: Sequence[str]) -> Iterator[Site]:
    """`peer` is another host of the job, or empty. `interfaces` are those that the user has named.

    A program may ask for its store much later, so the port stays bound and the kernel gives it to
    nobody else. Nothing listens there, so it takes no connection and torch can still bind it.
    """
    found = [*map(_of_interface, interfaces), peer and _towards(peer)]
    address, port = next(filter(is_outward, found), ""), USUAL_PORT
    with ExitStack() as stack:
        with suppress(OSError):  # a job that needs no network must run without one
            has_both = socket.has_dualstack_ipv6()
            holder = socket.socket(socket.AF_INET6 if has_both else socket.AF_INET)
            stack.enter_context(holder)
            if has_both:
                holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            holder.bind(("", 0))
            port = holder.getsockname()[1]
        yield Site(address, port, socket.gethostname())


def is_outward(address: str) -> bool:
    """Whether it means the same host wherever it is used."""
    with suppress(ValueError):
        parsed = ip_address(address)
        return not (parsed.is_loopback or (parsed.version == 6 and parsed.is_link_local))
    return False


def _of_interface(name: str) -> str:
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as asker:
        answer = fcntl.ioctl(asker, SIOCGIFADDR, name.encode().ljust(40, b"\0"))
        return socket.inet_ntoa(answer[20:24])
    return ""


def _towards(peer: str) -> str:
    """The address that packets to the peer would come from. None is sent."""
    with suppress(OSError, UnicodeError):
        family, kind, *_, endpoint = min(socket.getaddrinfo(peer, 9, type=socket.SOCK_DGRAM))
        with socket.socket(family, kind) as asker:
            asker.connect(endpoint)
            return str(asker.getsockname()[0])
    return ""


if __name__ == "__main__":
    with reserved(sys.argv[1].strip("-"), sys.argv[2:]) as site:
        sys.stdout.write(f"site {site.address} {site.port} {site.hostname}\n")
