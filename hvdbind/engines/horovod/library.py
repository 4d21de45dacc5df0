"""Finds the installed Horovod, and says what is wrong with it if it cannot serve a framework."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import io
from types import ModuleType


def load(framework: str) -> ModuleType:
    """Returns `horovod.<framework>` with a working extension, or raises ImportError."""
    if framework == "numpy":
        raise ImportError("Horovod has no binding for NumPy. The native engine does: use hvdrun.")
    if importlib.util.find_spec("horovod") is None:
        raise ImportError(f"Horovod is not installed. To get it: {_build_command(framework)}")
    try:
        # Where its extension is missing, the package prints a notice and imports all the same.
        with contextlib.redirect_stdout(io.StringIO()):
            importlib.import_module(f"horovod.{framework}.mpi_ops")
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ImportError(
            f"Horovod is installed, but its {framework} extension does not load ({cause}). "
            f"To rebuild it: {_build_command(framework)}"
        ) from error
    return importlib.import_module(f"horovod.{framework}")


def _build_command(framework: str) -> str:
    switch = "PYTORCH" if framework == "torch" else framework.upper()
    return f"HOROVOD_WITH_{switch}=1 pip install --no-cache-dir --force-reinstall --no-deps horovod"
