"""The variables that a rank starts with."""

from __future__ import annotations

import os
from collections.abc import Mapping

from hvdbind.contract.launch import JOB_FOLDER

THREAD_LIMITS = ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS")


def rank_environment(base: Mapping[str, str], rank: int, size: int, folder: str) -> dict[str, str]:
    environment = {"PYTHONUNBUFFERED": "1", **base}
    environment.pop("TORCHELASTIC_RUN_ID", None)  # or an outer torchrun would look innermost
    if size > 1 and "OMP_NUM_THREADS" not in base:
        share = str(max(1, len(os.sched_getaffinity(0)) // size))
        environment = {**dict.fromkeys(THREAD_LIMITS, share), **environment}
    return {
        **environment,
        JOB_FOLDER: folder,
        "HOROVOD_HOSTNAME": "localhost",
        "HOROVOD_RANK": str(rank),
        "HOROVOD_SIZE": str(size),
        "HOROVOD_LOCAL_RANK": str(rank),
        "HOROVOD_LOCAL_SIZE": str(size),
        "HOROVOD_CROSS_RANK": "0",
        "HOROVOD_CROSS_SIZE": "1",
    }
