"""`hvdrun --check-build`: which engine can serve which framework, and why not."""

from __future__ import annotations

import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import PathFinder

import hvdbind
from hvdbind.bootstrap import settings
from hvdbind.bootstrap.host import LIBRARY_REMEDY, usable_cores
from hvdbind.runner import handover

FRAMEWORKS = ("torch", "tensorflow", "mxnet", "jax", "numpy")
ENGINES = {"native": "shm", "horovod": "horovod"}

_PROBE = """
import importlib, sys
framework, engine = sys.argv[1:]
try:
    from hvdbind.common.extension import framework_obstacle
    from hvdbind.engines import horovod_obstacle
    problem = framework_obstacle(framework) or (engine == "horovod" and horovod_obstacle(framework))
    if problem:
        raise ImportError(problem)
    importlib.import_module(f"hvdbind.{framework}")
except ImportError as error:
    print(error)
    sys.exit(1)
"""
_NO_HOROVOD = "Horovod is not installed. The native engine does not need it."


def check_build() -> str:
    folders = [folder for folder in sys.path if folder != settings.ALIAS_FOLDER]
    engines = list(ENGINES) if PathFinder.find_spec("horovod", folders) else ["native"]
    cells = list(itertools.product(FRAMEWORKS, engines))
    with ThreadPoolExecutor(usable_cores()) as pool:
        gaps = dict(zip(cells, pool.map(_gap, cells)))
    for cell in itertools.product(FRAMEWORKS, ENGINES):
        gaps.setdefault(cell, _NO_HOROVOD)
    rows = [["", *ENGINES]]
    rows += [[f, *("no" if gaps[f, engine] else "yes" for engine in ENGINES)] for f in FRAMEWORKS]
    table = ["".join(f"{cell:12}" for cell in row).rstrip() for row in rows]
    hosts = _across_hosts(has_gloo=not gaps["torch", "native"])
    reasons = [f"\n{gap}" for gap in dict.fromkeys(gaps.values()) if gap]
    return "\n".join([f"hvdbind {hvdbind.__version__}\n", *table, "", *hosts, *reasons])


def _across_hosts(has_gloo: bool) -> list[str]:
    found = {"gloo": has_gloo, "mpi": handover.has_mpi(settings.environment())}
    serving = " or ".join(name for name, is_there in found.items() if is_there)
    line = f"Several hosts on the native engine: {f'yes, with {serving}' if serving else 'no'}."
    return [line] if has_gloo else [line, LIBRARY_REMEDY]


def _gap(cell: tuple[str, str]) -> str | None:
    """Asks a process of its own, as a broken extension can crash on import."""
    framework, engine = cell
    probe = subprocess.run(
        [sys.executable, "-c", _PROBE, framework, engine],
        env={**settings.environment(), settings.ENGINE: ENGINES[engine]},
        capture_output=True,
        text=True,
        errors="replace",
    )
    if probe.returncode == 0:
        return None
    crash = f"{framework} on {engine} crashes on import (status {probe.returncode}). Reinstall it."
    return probe.stdout.strip() or crash
