"""One rank of a benchmark of commits, with a transformer and Adam's state, 216 MiB in all.

Each step sleeps, so that the thread which writes has a core, as it would beside a GPU.
"""

from __future__ import annotations

import os
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from timing import report, start_hvd
from torch_step import stepping, transformer

hvd = start_hvd("hvdbind", "torch")
model = transformer(512)
optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters()))
stepping(model, optimizer, (1, 4, 512), hvd.rank())()


@hvd.elastic.run
def time_commits(state: Any) -> dict[str, float]:
    commits, delays = [], []
    for _ in range(60):
        hvd.barrier()
        began = time.perf_counter()
        state.commit()
        commits.append(time.perf_counter() - began)
        for _ in range(50):
            began = time.perf_counter()
            time.sleep(0.001)
            delays.append(time.perf_counter() - began - 0.001)
    return {
        "a commit": statistics.median(commits),
        "the longest commit": max(commits),
        "the longest delay between commits": max(delays),
    }


columns = {"in memory": time_commits(hvd.elastic.TorchState(model, optimizer))}
os.environ.update(HVDBIND_STATE_DIR="state", HVDBIND_STATE_SECONDS="0")
columns["always writing"] = time_commits(hvd.elastic.TorchState(model, optimizer))
assert len(list(Path("state").glob("commit-*"))) >= 2
rows = {row: {name: each[row] for name, each in columns.items()} for row in columns["in memory"]}
report(hvd.rank(), rows)
