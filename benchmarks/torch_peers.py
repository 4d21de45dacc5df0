"""Starting each library that works on torch tensors."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from types import ModuleType

import torch.distributed as dist


def start_hvd(peer: str) -> ModuleType:
    hvd = importlib.import_module("horovod.torch" if peer == "horovod" else "hvdbind.torch")
    hvd.init()
    return hvd


def start_gloo() -> tuple[int, int]:
    rank, size = int(os.environ["HOROVOD_RANK"]), int(os.environ["HOROVOD_SIZE"])
    dist.init_process_group("gloo", (Path.cwd() / "store").as_uri(), rank=rank, world_size=size)
    return rank, size
