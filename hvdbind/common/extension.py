"""The check that every framework subpackage runs on import. All version limits are here."""

from __future__ import annotations

import importlib
import importlib.machinery
import re
from dataclasses import dataclass
from pathlib import Path

import numpy

from hvdbind import engines
from hvdbind.bootstrap import settings

OLDEST_VERSIONS = {
    "torch": (2, 1),
    "tensorflow": (2, 15),
    "keras": (2, 15),
    "mxnet": (1, 9),
    "jax": (0, 10),
    "numpy": (1, 21),
}
TOO_NEW_FOR_MXNET = (1, 24)  # the NumPy that removed the aliases it uses


@dataclass(frozen=True)
class Minors:
    """A run of minor versions, with both ends."""

    first: tuple[int, int]
    last: tuple[int, int]

    def __contains__(self, version: object) -> bool:
        return self.first <= parse_version(str(version))[:2] <= self.last

    def __str__(self) -> str:
        return "{}.{} to {}.{}".format(*self.first, *self.last)


# Compiled collectives rest on a framework's private names and binary layouts, so they are used only
# where `make versions` has run them. Every other version takes a plain path.
KNOWN_INTERNALS = {
    "torch": Minors((2, 10), (2, 16)),
    "tensorflow": Minors((2, 18), (2, 22)),
    "jax": Minors((0, 10), (0, 12)),
}

imported_frameworks: set[str] = set()


def check_extension(
    ext_name: str, ext_env_var: str | None = None, pkg_path: str | None = None, *args: str
) -> None:
    """Raises ImportError unless the framework imports and some engine can serve it.

    `ext_name` is "torch", "hvdbind.torch" or "horovod.torch", and likewise for the others. Any
    other name is a compiled extension of the caller's own, at `args` beside `pkg_path`.
    """
    package, _, framework = ext_name.rpartition(".")
    if package in ("", "hvdbind", "horovod") and framework in OLDEST_VERSIONS:
        problem = framework_obstacle(framework) or _engine_obstacle(framework)
    elif pkg_path and args:
        problem = _file_obstacle(ext_name, ext_env_var, Path(pkg_path).parent.joinpath(*args))
    else:
        problem = f"hvdbind has no binding {ext_name!r}, only {', '.join(OLDEST_VERSIONS)}."
    if problem:
        raise ImportError(problem)


def require(framework: str) -> None:
    """Runs the check for a binding that is being imported, and counts it toward `init()`."""
    check_extension(framework)
    imported_frameworks.add(framework)


def framework_obstacle(framework: str) -> str | None:
    oldest = OLDEST_VERSIONS[framework]
    requirement = f"{framework}>={'.'.join(map(str, oldest))}"
    remedy = f"Run: pip install '{requirement}'"
    try:
        found = str(importlib.import_module(framework).__version__)
    except Exception as error:
        if framework == "mxnet" and parse_version(numpy.__version__) >= TOO_NEW_FOR_MXNET:
            remedy = f"NumPy {numpy.__version__} is too new for MXNet. {remedy} 'numpy<1.24'"
        return f"hvdbind.{framework} needs {framework}, which does not import ({error}). {remedy}"
    if parse_version(found) < oldest:
        return f"hvdbind.{framework} needs {requirement}, but {found} is installed. {remedy}"
    return None


def parse_version(text: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", text)[:3])


def _engine_obstacle(framework: str) -> str | None:
    """The native engine serves all. Keras leaves the check to the binding of its backend."""
    if framework == "keras" or settings.engine() != "horovod":
        return None
    problem = engines.horovod_obstacle(framework)
    return problem and f"No engine can serve {framework} ({settings.ENGINE} is horovod). {problem}"


def _file_obstacle(name: str, switch: str | None, stem: Path) -> str | None:
    if any(Path(f"{stem}{suffix}").exists() for suffix in importlib.machinery.EXTENSION_SUFFIXES):
        return None
    return f"Extension {name} has not been built: {stem} is missing. Reinstall it with {switch}=1."
