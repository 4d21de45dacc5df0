"""Readies this checkout for `make gpu` on a host that has only Python and torch.

    python3 tests/harness/gpu_kit.py 3.12

It builds the core in place, and fetches what the checks import for each of those Pythons.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
THIS_PYTHON = "{}.{}".format(*sys.version_info)
PACKAGES = {  # by the names that they are imported as
    "numpy": "numpy",
    "cloudpickle": "cloudpickle",
    "psutil": "psutil",
    "yaml": "PyYAML",
    "pytest": "pytest",
}
BEFORE_3_11 = ["exceptiongroup", "tomli"]  # pytest's, which pip would judge by its own Python
BUILD = ["setup.py", "--quiet", "build_ext", "--inplace"]
REMEDY = (
    f"Run `python3 tests/harness/gpu_kit.py {THIS_PYTHON}` in this checkout on a machine with a "
    "network, a compiler and a C library no newer than this host's. Then copy all of it here."
)


def folder_for(python):
    return ROOT / "build" / "gpu-kit" / python


def prepare(pythons):
    subprocess.run([sys.executable, *BUILD, "--force"], cwd=ROOT, check=True)
    for python in pythons:
        shutil.rmtree(folder_for(python), ignore_errors=True)
        is_old = tuple(map(int, python.split("."))) < (3, 11)
        options = ["--quiet", "--no-compile", "--only-binary=:all:", f"--python-version={python}"]
        wanted = [f"--target={folder_for(python)}", *PACKAGES.values(), *BEFORE_3_11 * is_old]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, *wanted], check=True)


def use():
    """Puts the packages that were brought ahead of the host's, or ends with what is missing."""
    if (folder := folder_for(THIS_PYTHON)).is_dir():
        sys.path.insert(0, str(folder))
        given = os.environ.get("PYTHONPATH")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), given]))
    if not importlib.util.find_spec("torch"):
        sys.exit(f"{sys.executable} has no torch. Choose another with `make gpu PYTHON=...`.")
    if missing := [name for key, name in PACKAGES.items() if not importlib.util.find_spec(key)]:
        sys.exit(f"This Python lacks {', '.join(missing)}. {REMEDY}")


def builds_here():
    """Not if a kit has come, whose core is fresh, though a copy may have changed its date."""
    compiler = (os.environ.get("CXX") or sysconfig.get_config_var("CXX") or "c++").split()[0]
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    has_tools = has_headers and shutil.which(compiler) and importlib.util.find_spec("setuptools")
    return bool(has_tools) and not folder_for(THIS_PYTHON).is_dir()


if __name__ == "__main__":
    prepare(sys.argv[1:] or [THIS_PYTHON])
