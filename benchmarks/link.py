"""One rank of the benchmark of a slow link between two hosts: link.py INTERFACE PEER..."""

from __future__ import annotations

import sys

import psutil
from collectives import checked_sum
from peers import start_peers
from timing import MIB, Work, median_seconds, report

import hvdbind.torch as hvd


def carried(interface: str) -> int:
    counts = psutil.net_io_counters(pernic=True)[interface]
    return counts.bytes_sent + counts.bytes_recv


def traffic(interface: str, work: Work) -> int:
    """The bytes that pass this host's interface in both directions while every rank works."""
    hvd.barrier()
    before = carried(interface)
    hvd.barrier()
    work()
    hvd.barrier()
    return carried(interface) - before


def main(interface: str, names: list[str]) -> None:
    work = {name: checked_sum(peer, [16 * MIB // 4]) for name, peer in start_peers(names).items()}
    nbytes = {name: traffic(interface, call) for name, call in work.items()}
    report(hvd.rank(), {"16 MiB": median_seconds(work, 1), "on the link, bytes": nbytes})


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
