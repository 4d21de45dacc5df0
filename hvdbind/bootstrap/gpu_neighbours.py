"""What else a process may do on its GPU, and hvdbind must keep clear of: captures and NCCL."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
SUCCESS = 0


@cache
def cuda_driver() -> Any:
    """None on another maker's card. torch has loaded it already."""
    try:
        return ctypes.PyDLL("libcuda.so.1")
    except OSError:
        return None


@contextmanager
def beside_captures() -> Iterator[None]:
    """For work on streams of our own, while the program may be capturing a graph.

    By default, a query of an event or a new allocation in any thread ends that capture in an error.
    CUDA lets each thread exempt itself, but torch has no call for that.
    """
    driver, mode = cuda_driver(), ctypes.pointer(ctypes.c_int(RELAXED))
    is_relaxed = driver and driver.cuThreadExchangeStreamCaptureMode(mode) == SUCCESS
    try:
        yield
    finally:
        if is_relaxed:
            driver.cuThreadExchangeStreamCaptureMode(mode)


def has_nccl_group() -> bool:
    """Whether the program has made one with torch.distributed.

    Two communicators can deadlock unless every rank calls them in the same order. Only an op that
    blocks has a fixed place among the program's calls. Any other starts when the ranks have agreed.
    """
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    return c10d is not None and "nccl" in " ".join(c10d._world.pg_backend_config.values())
