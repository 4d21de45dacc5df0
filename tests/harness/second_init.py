"""For a rank's program: a job that forms only after one rank's first `init()` has timed out."""

import os
from pathlib import Path

import pytest

import hvdbind
import hvdbind.numpy as hvd
from harness.programs import TIME_LIMIT, eventually

LIMITS = {"HOROVOD_STALL_CHECK_TIME_SECONDS": "0.1", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "0.5"}


def init_after_a_timeout(rank, message):
    """The others come only when `rank` has given up with that message."""
    given_up = Path("given up")
    if hvdbind.topology().rank == rank:
        os.environ.update(LIMITS)
        with pytest.raises(hvd.HorovodInternalError, match=message):
            hvd.init()
        for name in LIMITS:
            del os.environ[name]
        given_up.touch()
    eventually(given_up.exists, TIME_LIMIT)
    hvd.init()
