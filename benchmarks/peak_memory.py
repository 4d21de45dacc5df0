"""One rank that trains a wider transformer than torch_step.py's: peak_memory.py PEER

The C library is told to give back all large blocks, so that the peak is of memory that is in use.
"""

from __future__ import annotations

import ctypes
import resource
import sys
from functools import partial

from peers import start_torch_distributed
from timing import report
from torch_step import training, transformer

import hvdbind.torch as hvd

WIDTH = 512
M_MMAP_THRESHOLD = -3

if __name__ == "__main__":
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 64 << 10)
    hvd.init()
    start_torch_distributed("gloo")
    step, _ = training(sys.argv[1], hvd, partial(transformer, WIDTH), (2, 32, WIDTH))
    for _ in range(4):
        step()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    report(hvd.rank(), {"bytes": {sys.argv[1]: peak}})
