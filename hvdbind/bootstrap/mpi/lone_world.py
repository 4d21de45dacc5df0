"""Warns a program whose own MPI calls would see only one rank.

Only MPI's launchers connect COMM_WORLD. Under any other, each rank has a world of its own, and a
program that divides its work by mpi4py's rank and size goes wrong without an error.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from hvdbind.bootstrap.launch import Launch

_MODULE = "mpi4py.MPI"

_watching = False


def warn_if_used(launch: Launch) -> None:
    """Now, or when the program imports mpi4py's MPI. Once in a process."""
    global _watching
    if _watching or launch.offers_mpi:
        return
    _watching = True
    if module := sys.modules.get(_MODULE):
        _check(module, launch)
    else:
        sys.meta_path.insert(0, _ImportWatcher(launch))


def _check(mpi: Any, launch: Launch) -> None:
    if mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size == launch.size:
        return
    logging.getLogger("hvdbind").warning(
        "hvdbind: this program imports mpi4py, whose COMM_WORLD does not hold the %d ranks that %s "
        "started. If it uses MPI itself, start it with `hvdrun --mpi`, mpirun or "
        "`srun --mpi`.",
        launch.size,
        launch.launcher,
    )


class _ImportWatcher:
    """Leaves the finding to the other finders, and runs the check once the module has loaded."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _MODULE:
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_check(module: ModuleType) -> None:
                execute(module)
                _check(module, self._launch)

            spec.loader.exec_module = execute_and_check  # type: ignore[method-assign]
        return spec
