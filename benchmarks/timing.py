"""What every benchmark's ranks share. They start in an empty folder of their own."""

from __future__ import annotations

import importlib
import json
import os
import statistics
import time
from pathlib import Path
from types import ModuleType
from typing import Callable

OURS = "hvdbind"
ALONE = "no communication"
UNCHECKED = "HVDBIND_CHECK_FINITE=off"
PERIOD = 16  # sync_hosts_every
BF16, POWERSGD, SHARDED = "Compression.bf16", "Compression.powersgd(rank=4)", "shard_state=True"
LOCAL_SGD, DILOCO = (f"sync_hosts_every={PERIOD}, {name}" for name in ("local SGD", "DiLoCo"))
DDP, DDP_POWERSGD, DDP_ZERO = "DDP", "DDP with PowerSGD", "DDP with ZeroRedundancyOptimizer"
TURNS = 4
MIB = 1 << 20

Work = Callable[..., object]
Figures = dict[str, dict[str, float]]  # by row and column. Seconds, unless a row ends in "bytes"


def start_hvd(peer: str, framework: str) -> ModuleType:
    hvd = importlib.import_module(f"{'horovod' if peer == 'horovod' else 'hvdbind'}.{framework}")
    hvd.init()
    return hvd


def compare_steps(
    hvd: ModuleType, peers: list[str], build: Callable[[str, ModuleType], tuple[Work, Work]],
    repeats: int = 12,
) -> None:  # fmt: skip
    """`build` gives a training step, and a way to get a checksum of the weights."""
    built = {}
    for peer in peers:
        os.environ["HVDBIND_CHECK_FINITE"] = "off" if peer == UNCHECKED else ""
        built[peer] = step, _ = build(peer, hvd)
        step()  # in which a graph is traced
    seconds = median_seconds({peer: step for peer, (step, _) in built.items()}, repeats)
    for peer, (_, checksum) in built.items():
        # The ranks train on different data, so their weights agree only if they communicate.
        agree = len(set(hvd.allgather_object(checksum()))) == 1
        assert agree == (peer != ALONE), f"{peer} is wrong"
    report(hvd.rank(), {"step": seconds})


def median_seconds(
    work_by_peer: dict[str, Work], repeats: int, batches: dict[str, int] | None = None
) -> dict[str, float]:
    """The peers take turns of `repeats` timings. The first turn of each is a warm-up.

    A timing is of one call, or of as many as `batches` gives for that peer.
    """
    times: dict[str, list[float]] = {peer: [] for peer in work_by_peer}
    for _ in range(1 + TURNS):
        for peer, work in work_by_peer.items():
            calls = range((batches or {}).get(peer, 1))
            for _ in range(repeats):
                start = time.perf_counter()
                for _ in calls:
                    work()
                times[peer].append((time.perf_counter() - start) / len(calls))
    return {peer: statistics.median(measured[repeats:]) for peer, measured in times.items()}


def report(rank: int, figures: Figures) -> None:
    if rank == 0:
        Path("figures.json").write_text(json.dumps(figures))
