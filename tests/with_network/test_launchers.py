"""One script forms the same job under every launcher."""

import shutil
import sys

import pytest

from harness.network import CABLE
from harness.programs import HVDRUN, ON_OPEN_MPI, SCRIPTS, environment, require

PROGRAM = """
    import pathlib, numpy as np, hvdbind.numpy as hvd
    hvd.init()
    summed = hvd.allreduce(np.full(50_000, hvd.rank() + 1), op=hvd.Sum)[-1]
    place = hvd.size(), hvd.local_rank(), hvd.local_size(), hvd.cross_rank()
    pathlib.Path(f"{hvd.rank()}.rank").write_text(f"{hvd.engine_name()} {summed} {place}")
    """
MPIEXEC = [f"{SCRIPTS}/mpiexec", "-n", "3"]
MPIRUN = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-np", "3"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
ONE_HOST = ["(3, 0, 3, 0)", "(3, 1, 3, 0)", "(3, 2, 3, 0)"]
TWO_HOSTS = ["(3, 0, 2, 0)", "(3, 1, 2, 0)", "(3, 0, 1, 1)"]
ON_THE_CABLE = {name: CABLE for name, value in environment().items() if value == "lo"}

SLURM_CONF = """
ClusterName=test
SlurmctldHost=alpha
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
StateSaveLocation=/run/slurm-state
SlurmdSpoolDir=/run
SlurmdParameters=config_overrides
NodeName=alpha CPUs=2
NodeName=beta CPUs=1
PartitionName=all Nodes=ALL Default=YES
"""


def check(programs, engine, places):
    reports = [path.read_text() for path in sorted(programs.folder.glob("*.rank"))]
    assert reports == [f"{engine} 6 {place}" for place in places]


@pytest.mark.parametrize(
    ("command", "engine"),
    [
        ([*HVDRUN, "-np", "3"], "shm"),
        (MPIEXEC, "mpi"),
        (["env", "HVDBIND_ENGINE=shm", *MPIEXEC], "shm"),
        ([*ON_OPEN_MPI, *MPIRUN], "mpi"),
        ([*TORCHRUN, "--nproc-per-node=3", "--master-addr=127.0.0.1"], "shm"),
    ],
    ids=["hvdrun", "MPICH", "MPICH with shm", "Open MPI", "torchrun"],
)
def test_on_one_host(programs, command, engine):
    require(MPIRUN[0] in command and not shutil.which(MPIRUN[0]) and "install openmpi-bin")
    programs.run([*command, *programs.script(PROGRAM)])
    check(programs, engine, ONE_HOST)


def test_torchrun_on_two_hosts(programs, network):
    flags = [*TORCHRUN, "--nnodes=2", "--master-addr=alpha"]
    program = programs.script(PROGRAM)
    agents = [
        programs.start(
            [*network.on(host), *flags, f"--node-rank={node}", f"--nproc-per-node={n}", *program],
            **ON_THE_CABLE,
        )
        for node, (host, n) in enumerate([("alpha", 2), ("beta", 1)])
    ]
    for agent in agents:
        programs.finish(agent)
    check(programs, "gloo", TWO_HOSTS)


def test_srun_on_two_hosts(programs, network):
    require(not shutil.which("slurmctld") and "install slurmctld, slurmd and slurm-client")
    (programs.folder / "slurm.conf").write_text(SLURM_CONF)
    (programs.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1")  # which stays unused
    variables = {"SLURM_CONF": str(programs.folder / "slurm.conf"), **ON_THE_CABLE}
    for host, daemon in [("alpha", "slurmctld"), ("alpha", "slurmd"), ("beta", "slurmd")]:
        programs.start([*network.on(host), daemon, "-D"], **variables)
    srun = [*network.on("alpha"), "srun", "--nodes=2", "--ntasks=3"]
    programs.run([*srun, "--mpi=pmi2", *programs.script(PROGRAM)], **variables)
    check(programs, "mpi", TWO_HOSTS)
    alone = programs.run([*srun, "--mpi=none", *programs.script(PROGRAM)], None, **variables)
    assert "srun started 3 ranks, but MPICH" in alone.stderr and "--mpi=pmi2" in alone.stderr


def test_without_mpi4py_there_are_no_lone_copies(programs):
    (programs.folder / "mpi4py.py").write_text("raise ImportError('not installed')")
    assert "pip install mpi4py" in programs.run([*MPIEXEC, *programs.script(PROGRAM)], None).stderr
    assert not list(programs.folder.glob("*.rank"))
