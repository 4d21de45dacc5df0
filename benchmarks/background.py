"""One rank of the benchmarks of the engine while its program is elsewhere: background.py SUITE"""

from __future__ import annotations

import ctypes
import statistics
import sys
import time

import torch
from collectives import pattern
from timing import MIB, Figures, Work, report, start_hvd

hvd = start_hvd("hvdbind", "torch")

# The bytes, and for how many microseconds the peer is away. An op that needs it takes that long.
SMALL = {"4 B": (4, 20_000), "4 KiB": (4096, 20_000)}
LARGE = {"1 MiB": (MIB, 20_000), "64 MiB": (64 * MIB, 200_000)}
PASTIMES: dict[str, Work] = {
    "waits for it": lambda microseconds: None,
    "sleeps": ctypes.CDLL(None).usleep,
    "holds the GIL": ctypes.PyDLL(None).usleep,
}


def seconds_on_rank_0(own: torch.Tensor, pastime: Work, microseconds: int) -> float:
    tensor = own.clone()
    hvd.barrier()
    if hvd.rank() == 0:
        time.sleep(0.003)  # until the peer is away
    start = time.perf_counter()
    handle = hvd.allreduce_async_(tensor, name="x", op=hvd.Sum)
    if hvd.rank():
        pastime(microseconds)
    hvd.synchronize(handle)
    seconds = time.perf_counter() - start
    assert torch.equal(tensor * (hvd.rank() + 1), own * 3), "hvdbind is wrong"
    return seconds


def gil() -> Figures:
    """Large data between hosts goes through a library that is called from Python."""
    figures = {}
    for case, (nbytes, away) in (SMALL | LARGE if hvd.engine_name() == "shm" else SMALL).items():
        own = pattern(nbytes // 4, hvd.rank())
        turns = [
            [seconds_on_rank_0(own, pastime, away) for pastime in PASTIMES.values()]
            for _ in range(5 if nbytes > MIB else 25)
        ]
        figures[case] = dict(zip(PASTIMES, map(statistics.median, zip(*turns))))
    return figures


def idle(seconds: float = 3.0) -> Figures:
    """The figure is that of the busiest rank."""

    def share_of_a_core() -> dict[str, float]:
        time.sleep(0.1)
        before = time.process_time()
        time.sleep(seconds)
        share = (time.process_time() - before) / seconds
        return {"hvdbind": max(hvd.allgather_object(share))}

    def submit() -> int:
        return hvd.allreduce_async(torch.ones(1), name="pending")

    hvd.barrier()
    figures = {"no op in flight": share_of_a_core()}
    early = submit() if hvd.rank() else None
    figures["an op waits for a peer"] = share_of_a_core()
    hvd.synchronize(submit() if early is None else early)
    return figures


if __name__ == "__main__":
    report(hvd.rank(), {"gil": gil, "idle": idle}[sys.argv[1]]())
