"""One rank of the benchmark of control traffic: the bytes on its link to the relay in each step.

The steps are the torch optimizer's, on 72 parameters in 5 buckets, too large to go with a request.
"""

from __future__ import annotations

import socket
import struct
from types import ModuleType

import psutil
import torch
from timing import report, start_hvd

STEPS = 5
TCP_COUNTERS = struct.Struct("120xQQ")  # tcpi_bytes_acked and tcpi_bytes_received of `tcp_info`


def control_sockets(hvd: ModuleType) -> list[socket.socket]:
    """This rank's connections, but for those to other ranks, which carry the tensors."""
    own = [each for each in psutil.Process().net_connections("tcp") if each.raddr]
    everyones = hvd.allgather_object([(each.laddr.port, each.raddr.port) for each in own])
    of_ranks = {ports for connections in everyones for ports in connections}
    links = [each for each in own if (each.raddr.port, each.laddr.port) not in of_ranks]
    assert links, "this rank has no TCP connection to a relay"
    return [socket.fromfd(link.fd, link.family, link.type) for link in links]


def carried(links: list[socket.socket]) -> int:
    infos = (link.getsockopt(socket.SOL_TCP, socket.TCP_INFO, TCP_COUNTERS.size) for link in links)
    return sum(sum(TCP_COUNTERS.unpack(info)) for info in infos)


def main() -> None:
    hvd = start_hvd("hvdbind", "torch")
    weights = [torch.nn.Parameter(torch.zeros(48, 32)) for _ in range(72)]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights), groups=5)
    links = control_sockets(hvd)

    def bytes_a_step() -> float:
        before = carried(links)
        for _ in range(STEPS):
            optimizer.zero_grad()
            torch.stack(weights).sum().backward()
            optimizer.step()
        return (carried(links) - before) / STEPS

    steps = {"steps 1 to 5": bytes_a_step(), "steps 6 to 10": bytes_a_step()}
    report(hvd.rank(), {"bytes": steps})


if __name__ == "__main__":
    main()
