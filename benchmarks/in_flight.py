"""One rank of the benchmark of many ops in flight: in_flight.py "separate tensors"|"one tensor"

Rank 1 submits nothing until rank 0 has submitted everything, so all the ops are in flight at once.
"""

from __future__ import annotations

import sys
import time

import psutil
import torch
from timing import report, start_hvd

hvd = start_hvd("hvdbind", "torch")


def cost_of_each(count: int, on_one_tensor: bool) -> tuple[float, float]:
    """Returns the seconds and the resident bytes, without those of the tensors."""
    rows = torch.full((1 if on_one_tensor else count, 4), float(hvd.rank()))
    tensors, process = list(rows) * (count // len(rows)), psutil.Process()
    hvd.barrier()
    before, start = process.memory_info().rss, time.perf_counter()
    if hvd.rank():
        hvd.recv(0)
    handles = [hvd.allreduce_async_(tensor, op=hvd.Max) for tensor in tensors]
    growth = process.memory_info().rss - before
    if not hvd.rank():
        hvd.send(torch.ones(1), 1)
    for handle in handles:
        hvd.synchronize(handle)
    seconds = time.perf_counter() - start
    assert rows.eq(1).all(), "hvdbind is wrong"
    return seconds / count, max(hvd.allgather_object(growth)) / count


def main(on_one_tensor: bool) -> None:
    # The most come first, since later ops reuse the memory of earlier ones.
    costs = {f"{n:,} ops": cost_of_each(n, on_one_tensor) for n in (100_000, 10_000, 1_000)}
    times = {column: seconds for column, (seconds, _) in costs.items()}
    report(hvd.rank(), {"time": times, "bytes": {"100,000 ops": costs["100,000 ops"][1]}})


if __name__ == "__main__":
    main(sys.argv[1] == "one tensor")
