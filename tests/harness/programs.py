"""Starting processes from a test, with a time limit and nothing left behind."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from harness.forks import forked
from harness.network import CABLE

TESTS = Path(__file__).parent.parent
ROOT = TESTS.parent
SCRIPTS = sysconfig.get_path("scripts")
HVDRUN = [sys.executable, "-m", "hvdbind.runner"]
UNMET = "This machine cannot run it: "
TIME_LIMIT = int(os.environ.get("TEST_TIME_LIMIT", 240))  # while other suites share the cores
# XLA's newer emitters for its own kernels take half as long again to compile them.
QUICK_JAX = {"XLA_FLAGS": "--xla_cpu_use_fusion_emitters=false"}
VARIANTS = {
    "jax": QUICK_JAX,
    "keras-torch": {"KERAS_BACKEND": "torch"},
    "keras-jax": {"KERAS_BACKEND": "jax", **QUICK_JAX},
    "keras-2": {"TF_USE_LEGACY_KERAS": "1"},
    "cuda-staged": {"ROUTE": "staged"},
    "cuda-nccl": {"ROUTE": "nccl", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"},
}
START = (
    "import os, sys, time, numpy as np, hvdbind, hvdbind.numpy as hvd; "
    "from harness.lazily import pytest\n"
)
ON_OPEN_MPI = ["env", "MPI4PY_LIBMPI=libmpi.so.40"]  # the system's. Without it, MPICH from pip


def environment(**extra):
    ours = ("HOROVOD_", "HVDBIND_", "OMP_NUM_THREADS", "TF_NUM_")
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(ours)}
    return {
        **inherited,
        "PATH": os.pathsep.join([SCRIPTS, os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")])),
        "KERAS_BACKEND": "tensorflow",
        "JAX_PLATFORMS": "cpu",
        # A graph that an earlier version of our code has compiled would pass for this one's.
        "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
        "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
        # Inductor's own kernels are not what is tested, so they are built the quickest way.
        "CXX": str(TESTS / "harness/unoptimised-g++"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCHINDUCTOR_VEC_ISA_OK": "0",
        "TF_CPP_MIN_LOG_LEVEL": "2",
        "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",  # or MPICH's waits spin on cores that others need
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # those of LLVM, which do not reorder ops
        "XLA_FLAGS": "--xla_backend_optimization_level=0",  # the same for TensorFlow
        **dict.fromkeys(
            ["GLOO_SOCKET_IFNAME", "HYDRA_IFACE", "UCX_NET_DEVICES", "FI_TCP_IFACE"], "lo"
        ),
        **dict.fromkeys(["OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_oob_tcp_if_include"], "lo"),
        **extra,
    }


def engine_name(engine):
    return "mpi" if engine == "openmpi" else engine


def require(obstacle):
    """Skips a test that this machine cannot run, unless NO_SKIPS says that it must."""
    if obstacle:
        (pytest.fail if os.environ.get("NO_SKIPS") else pytest.skip)(f"{UNMET}{obstacle}")


def launcher(engine, size, network=None):
    """`size` is a number of ranks, or those of each of the `network`'s hosts, as in "2+1"."""
    if engine == "openmpi":
        require(not shutil.which("ompi_info") and "install Open MPI (openmpi-bin)")
        return [*ON_OPEN_MPI, *launcher("mpi", size, network)]
    if network:
        slots = size.split("+")
        flags = [
            "-H",
            ",".join(map(":".join, zip(network.hosts, slots))),
            "--network-interface",
            CABLE,
        ]
        here = launcher(engine, sum(map(int, slots)))
        unset = (f"-u{name}" for name, value in environment().items() if value == "lo")
        return [*network.on("alpha"), "env", *unset, *here, *flags, *network.ssh_flags]
    if engine != "horovod":
        return [*HVDRUN, "-np", str(size), *["--engine", engine] * (engine != "shm")]
    assert importlib.util.find_spec("horovod"), "--engine horovod needs Horovod"
    threads = ["env", "OMP_NUM_THREADS=1"]
    if mpiexec := shutil.which("mpiexec", path=SCRIPTS):
        return [*threads, mpiexec, "-l", "-n", str(size)]
    return [*threads, "horovodrun", "--gloo", "--network-interface", "lo", "-np", str(size)]


def kill_tree(process):
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)


class Programs:
    """`preloaded` says which fork server runs them. By default each has a Python of its own."""

    def __init__(self, folder, engine, preloaded=None):
        self.folder = folder
        self.engine = engine
        self._preloaded = preloaded
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self._started:
            kill_tree(process)

    def script(self, source, name="program.py"):
        path = self.folder / name
        path.write_text(textwrap.dedent(source))
        return [sys.executable, str(path)]

    def start(self, command, **variables):
        pipes = dict.fromkeys(["stdout", "stderr", "stdin"], subprocess.PIPE)
        variables = environment(**variables)
        command = forked(command, self._preloaded, variables)
        process = subprocess.Popen(command, cwd=self.folder, env=variables, **pipes)
        self._started.append(process)
        return process

    def finish(self, process, status=0, stdin=b""):
        """Checks the exit status, where None stands for any failure."""
        stdout, stderr = (text.decode() for text in process.communicate(stdin, TIME_LIMIT))
        as_expected = process.returncode != 0 if status is None else process.returncode == status
        assert as_expected, f"exit status {process.returncode}\n{stdout}\n{stderr}"
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def pids(self, count):
        """Waits for that many ranks to have made a file PID.pid each."""
        eventually(lambda: len(list(self.folder.glob("*.pid"))) == count)
        return [int(path.stem) for path in self.folder.glob("*.pid")]

    def run(self, command, status=0, **variables):
        return self.finish(self.start(command, **variables), status)

    def python(self, source, status=0, **variables):
        return self.run(self.script(source), status, **variables)

    def example(self, name, *options, **variables):
        """Runs one on 2 ranks, and checks what all of them report."""
        command = [*launcher(self.engine, 2), *options, sys.executable, ROOT / "examples" / name]
        output = self.run(command, **variables).stdout
        assert f"2 ranks on the {engine_name(self.engine)} engine" in output
        assert float(re.search(r"test accuracy: ([\d.]+)%", output)[1]) > 95
        assert "replicas identical: True" in output

    def aliased_job(self, size, source, **variables):
        python, path = self.script(source)
        aliasing = [python, "-m", "hvdbind", "--as-horovod", path]
        return self.run([*launcher(self.engine, size), *aliasing], **variables)

    def job(self, size, source, status=0, **variables):
        return self.run([*launcher(self.engine, size), *self.script(source)], status, **variables)
