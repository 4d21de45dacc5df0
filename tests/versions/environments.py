"""Builds the environments under .envs/versions, and keeps each until its recipe changes."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
HOME = (ROOT / ".envs" / "versions").resolve()
HVDBIND_NEEDS = ("numpy", "cloudpickle", "psutil", "pyyaml")
# tf_keras asks for the large build of TensorFlow, and torch for a compiler that serves only GPUs.
NEVER_INSTALLED = ("tensorflow", "triton")


class Environment(NamedTuple):
    name: str
    python: str = "3.11"
    conda: tuple = ()
    pypi: tuple = ()

    def build(self):
        """Returns the path of its Python."""
        folder = HOME / self.name
        python = folder / "bin" / "python"
        if _is_made(folder, self):
            return python
        if self.pypi:
            bare = Environment(f"python-{self.python}", self.python).build()
            _uv("venv", "--python", bare, folder)
            _install("--python", python, *self.pypi, *HVDBIND_NEEDS)
        else:
            packages = [f"python={self.python}", *self.conda, *(self.conda and HVDBIND_NEEDS)]
            options = ["--quiet", "--yes", "--channel", "conda-forge", "--no-pyc"]
            _run("micromamba", "create", *options, "--prefix", folder, *packages)
        _mark_made(folder, self)
        return python


class Layer(NamedTuple):
    """Packages without their dependencies, which hide an environment's own from PYTHONPATH."""

    name: str
    pypi: tuple

    def build(self, python):
        """Returns its folder."""
        folder = HOME / self.name
        if not _is_made(folder, self):
            _install("--python", python, "--target", folder, "--no-deps", *self.pypi)
            _mark_made(folder, self)
        return folder


def _is_made(folder, recipe):
    """Clears away what another recipe, or an interrupted build, has left."""
    mark = folder / "made-of"
    if mark.exists() and mark.read_text() == repr(recipe):
        return True
    shutil.rmtree(folder, ignore_errors=True)
    return False


def _mark_made(folder, recipe):
    (folder / "made-of").write_text(repr(recipe))


def _install(*arguments):
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as excluded:
        print(*NEVER_INSTALLED, sep="\n", file=excluded, flush=True)
        _uv("pip", "install", "--excludes", excluded.name, *arguments)


def _uv(*arguments):
    _run("uv", "--quiet", "--no-config", *arguments)


def _run(*command):
    if not shutil.which(command[0]):
        sys.exit(f"The environments need {command[0]}. Install it, and try again.")
    subprocess.run(list(map(os.fspath, command)), check=True, stdout=sys.stderr)
