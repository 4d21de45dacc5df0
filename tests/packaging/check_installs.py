"""Each way of installing gives a package that works outside the checkout: `tox -e packaging`."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAM = """
import pathlib, numpy as np, hvdbind, hvdbind.numpy as hvd
hvd.init()
home = pathlib.Path(hvdbind.__file__).parent
summed = hvd.allreduce(np.array(hvd.rank() + 1), op=hvd.Sum)
print(f"{summed} {home} {(home / 'py.typed').exists()}")
"""
AS_HOROVOD = """
import importlib.metadata, horovod.numpy as hvd
hvd.init()
print(f"{hvd.engine_name()} {hvd.size()} {importlib.metadata.version('horovod')}")
"""
CLIENT = """
[project]
name = "client"
version = "1"
dependencies = ["horovod[pytorch]>=0.24,<=0.28.1"]
"""


def python(*arguments, **options):
    subprocess.run([sys.executable, *arguments], check=True, timeout=300, **options)


@pytest.fixture(scope="module")
def quickly(tmp_path_factory):
    """The three builds have the same sources, and the speed of none is tested."""
    variables = {**os.environ, "CXXFLAGS": "-O0"}
    if shutil.which("ccache"):
        variables.update(CXX="ccache g++", CCACHE_DIR=str(tmp_path_factory.mktemp("ccache")))
    return variables


@pytest.fixture(scope="module")
def sources(quickly, tmp_path_factory):
    dist = tmp_path_factory.mktemp("dist")
    build = [ROOT / "tests/build-manylinux", sys.executable, dist]
    subprocess.run(build, env=quickly, check=True, timeout=300)
    (wheel,), (sdist,) = dist.glob("*-cp39-abi3-*.whl"), dist.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{ROOT.as_uri()}"}


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_install(sources, quickly, kind, tmp_path):
    if kind == "git" and not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    install = ["install", "--quiet", "--no-deps", "--no-cache-dir", "--target", site]
    python("-m", "pip", *install, sources[kind], env=quickly)
    command = [site / "bin" / "hvdrun", "-np", "2", sys.executable, "-c", PROGRAM]
    output = subprocess.check_output(command, cwd=tmp_path, env={"PYTHONPATH": site}, timeout=60)
    assert output.decode().count(f":3 {site / 'hvdbind'} True") == 2


@pytest.fixture(scope="module")
def stand_in(sources, tmp_path_factory):
    """Runs a command in a new environment, which got both distributions with no compiler."""
    folder = tmp_path_factory.mktemp("stand-in")
    python("-m", "venv", folder)
    needs = folder / "needs"
    needs.mkdir()
    (needs / "pyproject.toml").write_text(CLIENT)
    source = shutil.copytree(ROOT / "standin", folder / "source")

    def run(*command, status=0, **variables):
        variables = {**os.environ, "PATH": f"{folder}/bin:{os.defpath}", **variables}
        options = {"cwd": folder, "env": variables, "timeout": 300, "text": True}
        ran = subprocess.run(command, capture_output=True, **options)
        assert ran.returncode == status, ran.stdout + ran.stderr
        return ran.stdout + ran.stderr

    run("pip", "install", "--quiet", sources["wheel"], source, CXX="false")
    run("pip", "install", "--quiet", "--no-deps", needs)
    return run


def test_the_wheel_is_for_manylinux(sources):
    assert "manylinux" in sources["wheel"].name
    python("-m", "auditwheel", "show", sources["wheel"])


def test_the_core_shares_no_cxx_symbol_with_a_framework(sources, tmp_path):
    with zipfile.ZipFile(sources["wheel"]) as wheel:
        core = wheel.extract("hvdbind/_native.abi3.so", tmp_path)

    def read(*command):
        return subprocess.check_output([*command, core], text=True, timeout=60)

    assert read("nm", "--dynamic", "--defined-only").split()[1:] == ["T", "PyInit__native"]
    assert " _Z" not in read("nm", "--dynamic", "--undefined-only")
    libraries = re.findall(r"NEEDED +(\S+)\.so", read("objdump", "--private-headers"))
    assert "libgcc_s" in libraries
    assert "libstdc++" not in libraries


def test_the_stand_in_satisfies_a_client_and_gives_hvdbind(stand_in):
    assert "No broken requirements" in stand_in("pip", "check")
    assert stand_in("horovodrun", "--version") == "0.28.1\n"
    output = stand_in("horovodrun", "-np", "2", "python", "-c", AS_HOROVOD, PYTHONPATH="")
    assert output.count("shm 2 0.28.1+hvdbind") == 2


@pytest.mark.parametrize("python", [["PYTHONPATH=.", "python"], ["python", "-I"]], ids=" ".join)
def test_as_torch_needs_no_pythonpath(stand_in, python):
    asking = ["env", *python, "-c", "import sys; print(type(sys.meta_path[0]).__name__)"]
    assert "Watcher" in stand_in("hvdrun", "-np", "1", "--as-torch", *asking)
    assert "Watcher" not in stand_in("hvdrun", "-np", "1", *asking)


def test_the_stand_in_is_not_taken_for_horovod(stand_in):
    command = ["hvdrun", "-np", "1", "--engine", "horovod", "true"]
    assert "needs horovodrun, which is not installed" in stand_in(*command, status=1)
    asking = "import horovod; from hvdbind import engines; print(engines.horovod_obstacle('torch'))"
    assert "Horovod is not installed" in stand_in("python", "-c", asking)


def test_horovodrun_prefers_mpi_once_it_is_installed(stand_in):
    stand_in("pip", "install", "--quiet", "mpi4py", "mpich")
    loopback = dict.fromkeys(["HYDRA_IFACE", "UCX_NET_DEVICES", "FI_TCP_IFACE"], "lo")
    for flags, engine in [([], "mpi"), (["--gloo"], "shm"), (["--min-np", "2"], "shm")]:
        output = stand_in("horovodrun", "-np", "2", *flags, "python", "-c", AS_HOROVOD, **loopback)
        assert output.count(f"{engine} 2 ") == 2
