"""The real relays of 512 hosts of 8 ranks, in one process. Their sockets are not counted.

This builds and runs simulated.cpp, which shares the simulation of the core's tests.
"""

from __future__ import annotations

import statistics
import subprocess
from collections import defaultdict
from tempfile import TemporaryDirectory

from tables import ROOT
from timing import report

if __name__ == "__main__":
    with TemporaryDirectory() as build:
        make = ["make", "--silent", "--no-print-directory", f"--directory={ROOT}/tests/core"]
        printed = subprocess.check_output([*make, "simulated", f"BUILD={build}"], text=True)
    steps = defaultdict(list)
    for ops, seconds in map(str.split, printed.splitlines()):
        steps[ops].append(float(seconds))
    report(0, {f"{ops} ops": {"time": statistics.median(each)} for ops, each in steps.items()})
