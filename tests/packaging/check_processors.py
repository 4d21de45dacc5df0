"""The core on processors that this machine is not, under qemu-user: `tox -e processors`.

This checks the instructions. It cannot check ARM's weaker ordering of memory, since the emulated
threads run with this machine's.
"""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.programs import HVDRUN, ROOT, TESTS, Programs, require

KERNEL_TESTS = [
    "-m",
    "pytest",
    "--noconftest",
    "-pno:cacheprovider",
    TESTS / "package/test_native.py",
]


@pytest.fixture
def programs(tmp_path):
    require(platform.machine() != "x86_64" and "run it on x86-64")
    missing = not all(map(shutil.which, ["qemu-aarch64", "aarch64-linux-gnu-g++", "apt-get"]))
    require(missing and "install Debian's qemu-user and g++-aarch64-linux-gnu")
    with Programs(tmp_path, "shm") as started:
        yield started


def check(programs, python):
    assert " passed" in programs.run([*python, *KERNEL_TESTS]).stdout
    job = programs.run([*HVDRUN, "-np", "2", *python, TESTS / "harness/every_collective.py"])
    assert job.stdout.count("right") == 2


@pytest.mark.parametrize(("cpu", "has_avx2"), [("Nehalem", False), ("Haswell", True)])
def test_the_baseline_and_avx2_kernels(programs, cpu, has_avx2):
    python = ["qemu-x86_64", "-cpu", cpu, sys.executable]
    source = "from numpy._core._multiarray_umath import __cpu_features__ as has"
    found = programs.run([*python, "-c", f"{source}; print(has['AVX2'], has['AVX512F'])"])
    assert found.stdout.split() == [str(has_avx2), "False"]
    check(programs, python)


def test_arm(programs):
    root = Path(subprocess.check_output([TESTS / "arm-root"], text=True, timeout=600).strip())
    ignored = shutil.ignore_patterns("*.so")
    package = shutil.copytree(ROOT / "hvdbind", programs.folder / "arm/hvdbind", ignore=ignored)
    (headers,) = root.glob("usr/include/python3.*")
    variables = {
        "CXX": "aarch64-linux-gnu-g++",
        "LDCXXSHARED": "aarch64-linux-gnu-g++ -shared",
        "CXXFLAGS": f"-Werror -isystem {headers} -idirafter {headers.parent}",
    }
    build = [sys.executable, "setup.py", "build_ext", "-b", package.parent, "-t", programs.folder]
    subprocess.run(build, cwd=ROOT, env={**os.environ, **variables}, check=True, timeout=300)
    # Installing BLAS and LAPACK would have linked them into the usual folder.
    libraries = ":".join(f"{root}/usr/lib/aarch64-linux-gnu/{name}" for name in ("blas", "lapack"))
    emulator = ["qemu-aarch64", "-L", root, "-E", f"LD_LIBRARY_PATH={libraries}"]
    python = ["env", f"PYTHONPATH={package.parent}", *emulator, root / "usr/bin/python3"]
    machine = programs.run([*python, "-c", "import platform; print(platform.machine())"])
    assert machine.stdout == "aarch64\n"
    check(programs, python)
