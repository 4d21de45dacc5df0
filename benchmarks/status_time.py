"""One rank of a benchmark of `hvdrun --status --stacks`, by what the last rank is doing."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
import time

from timing import OURS, report, start_hvd

STUCK_SECONDS = 3

hvd = start_hvd(OURS, "numpy")
last = hvd.allgather_object(os.getpid())[-1]  # the hosts of these jobs share their processes
ways = {
    "sleeps": lambda: time.sleep(STUCK_SECONDS),
    "is in native code": lambda: ctypes.CDLL(None).sleep(STUCK_SECONDS),
    "holds the GIL": lambda: ctypes.PyDLL(None).sleep(STUCK_SECONDS),
    "is stopped": lambda: os.kill(last, signal.SIGSTOP),
}
figures = {}
for row, get_stuck in ways.items():
    hvd.barrier()
    if os.getpid() == last:
        get_stuck()
    elif hvd.rank() == 0:
        time.sleep(0.2)
        command = [sys.executable, "-m", "hvdbind.runner", "--status", str(os.getpid()), "--stacks"]
        began = time.perf_counter()
        answer = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        figures[row] = {OURS: time.perf_counter() - began}
        assert ("stopped" if row == "is stopped" else "in <lambda>") in answer, answer
        os.kill(last, signal.SIGCONT)
hvd.barrier()
report(hvd.rank(), figures)
