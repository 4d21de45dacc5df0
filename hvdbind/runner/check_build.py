"""`hvdrun --check-build`: which engine can serve which framework, and why not."""

from __future__ import annotations

import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import hvdbind
from hvdbind.contract import settings

FRAMEWORKS = ("torch", "tensorflow", "mxnet", "numpy")
ENGINES = {"native": "shm", "horovod": "horovod"}

_PROBE = """
import importlib, sys
try:
    importlib.import_module(sys.argv[1])
except ImportError as error:
    print(error)
    sys.exit(1)
"""


def check_build() -> str:
    cells = list(itertools.product(FRAMEWORKS, ENGINES))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        gaps = dict(zip(cells, pool.map(_gap, cells)))
    rows = [["", *ENGINES]]
    rows += [[f, *("no" if gaps[f, engine] else "yes" for engine in ENGINES)] for f in FRAMEWORKS]
    table = ["".join(f"{cell:12}" for cell in row).rstrip() for row in rows]
    reasons = [f"\n{gap}" for gap in dict.fromkeys(gaps.values()) if gap]
    return "\n".join([f"hvdbind {hvdbind.__version__}\n", *table, *reasons])


def _gap(cell: tuple[str, str]) -> str | None:
    """Asks a process of its own, as a broken extension can crash on import."""
    framework, engine = cell
    probe = subprocess.run(
        [sys.executable, "-c", _PROBE, f"hvdbind.{framework}"],
        env={**settings.environment(), settings.ENGINE: ENGINES[engine]},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if probe.returncode == 0:
        return None
    crash = f"{framework} on {engine} crashes on import (status {probe.returncode}). Reinstall it."
    return probe.stdout.strip() or crash
