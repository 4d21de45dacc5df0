"""One rank of the benchmark of control traffic: what a rank reads from the hub in each step.

The steps are the torch optimizer's, on 72 parameters in 5 buckets.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from timing import report, start_hvd

from hvdbind.hub.client import Connection

STEPS = 10
received = 0


def count_records() -> None:
    records = Connection.records

    def counted(connection: Connection) -> Iterator[tuple[int, bytes]]:
        global received
        for sender, body in records(connection):
            received += len(body)
            yield sender, body

    Connection.records = counted


def main() -> None:
    count_records()
    hvd = start_hvd("hvdbind", "torch")
    weights = [torch.nn.Parameter(torch.zeros(32, 32)) for _ in range(72)]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights), groups=5)

    def bytes_a_step() -> float:
        before = received
        for _ in range(STEPS):
            optimizer.zero_grad()
            torch.stack(weights).sum().backward()
            optimizer.step()
        return (received - before) / STEPS

    first, *_, last = [bytes_a_step() for _ in range(5)]
    steps = {"steps 1 to 10": first, "steps 41 to 50": last}
    report(hvd.rank(), {"bytes": steps})


if __name__ == "__main__":
    main()
