"""Which of the libraries that connect hosts are installed. None of them is loaded to find out."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
from collections.abc import Mapping
from functools import cache

from hvdbind.bootstrap import settings

REMEDY = (
    "The lightest way to span hosts is `pip install mpi4py mpich` on each of them. Elastic jobs, "
    "Ray and Spark need Gloo, and so the CPU build of torch 2.1 or later, whatever you train with."
)

_VENDOR = """
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
print(MPI.get_vendor()[0])
"""


def has_gloo() -> bool:
    """Gloo comes with torch."""
    return bool(importlib.util.find_spec("torch"))


@cache
def has_mpi() -> bool:
    return "mpi4py.MPI" in sys.modules or bool(mpi_vendor(settings.environment()))


def mpi_vendor(variables: Mapping[str, str]) -> str:
    """The maker of the library that mpi4py loads, or nothing if either of them is missing."""
    if not importlib.util.find_spec("mpi4py"):
        return ""
    command = [sys.executable, "-c", _VENDOR]
    return subprocess.run(command, env=variables, capture_output=True, text=True).stdout.strip()
