"""Starts torch.distributed over Gloo on the ranks of an hvdrun job."""

from __future__ import annotations

import os
from pathlib import Path

import torch.distributed as dist


def start_gloo() -> tuple[int, int]:
    rank, size = int(os.environ["HOROVOD_RANK"]), int(os.environ["HOROVOD_SIZE"])
    dist.init_process_group("gloo", (Path.cwd() / "store").as_uri(), rank=rank, world_size=size)
    return rank, size
