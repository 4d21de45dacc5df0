"""What every benchmark's ranks share. They start in an empty folder of their own."""

from __future__ import annotations

import json
import statistics
import time
from pathlib import Path
from typing import Callable


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    """Every rank makes the same number of calls, the first fifth of them to warm up."""
    times = []
    for _ in range(repeats + repeats // 4):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[-repeats:])


def report(rank: int, seconds: dict[str, float]) -> None:
    if rank == 0:
        Path("seconds.json").write_text(json.dumps(seconds))
