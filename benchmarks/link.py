"""One rank of the benchmark of a slow link between two hosts: link.py INTERFACE PEER..."""

from __future__ import annotations

import sys

import psutil
from collectives import checked_sum
from peers import start_peers
from timing import MIB, median_seconds, report


def carried(interface: str) -> int:
    counts = psutil.net_io_counters(pernic=True)[interface]
    return counts.bytes_sent + counts.bytes_recv


def main(interface: str, names: list[str]) -> None:
    peers = start_peers(names)
    work = {name: checked_sum(peer, [16 * MIB // 4]) for name, peer in peers.items()}
    ours, traffic = peers["hvdbind"], {}
    for name, call in work.items():
        ours.hvd.barrier()
        before = carried(interface)
        ours.hvd.barrier()
        call()
        ours.hvd.barrier()
        traffic[name] = carried(interface) - before
    report(ours.rank, {"16 MiB": median_seconds(work, 1), "on the link, bytes": traffic})


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
