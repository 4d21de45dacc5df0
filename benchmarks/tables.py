"""What is measured, and how each job is started."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import NamedTuple

from timing import ALONE

ROOT = Path(__file__).resolve().parent.parent
CURRENT = Path(sys.executable).parent
WITH_HOROVOD = ROOT / ".envs" / "horovod" / "bin"
WITH_MXNET = ROOT / ".envs" / "tox" / "mxnet-horovod" / "bin"

OURS = "hvdbind"
OPEN_MPI = ["env", "MPI4PY_LIBMPI=libmpi.so.40"]  # the system's. Without it, MPICH from pip


class Job(NamedTuple):
    """Peers that one launcher can start share their processes, and take turns more finely."""

    launcher: list[object]  # up to the program's interpreter
    peers: list[str]
    label: str = ""  # for its rows, if other jobs of the table have the same peers


class Table(NamedTuple):
    title: str
    program: list[str]
    jobs: list[Job]
    link: str = ""  # a queueing discipline, for jobs that span the tests' two hosts
    most_rounds: int = sys.maxsize


def hvdrun(*flags: str, ranks: int = 2, scripts: Path = CURRENT) -> list[object]:
    return [scripts / "python", "-m", "hvdbind.runner", f"-np={ranks}", *flags, scripts / "python"]


def mpich(scripts: Path) -> list[object]:
    return [scripts / "mpiexec", "-n", 2, scripts / "python"]


def steps(title: str, framework: str, scripts: Path, horovod: list[object]) -> Table:
    jobs = [Job(hvdrun(scripts=scripts), [OURS, ALONE]), Job(horovod, ["horovod"])]
    return Table(f"A step on {title}", [f"{framework}_step.py"], jobs)


open_mpi = [*OPEN_MPI, "mpirun.openmpi", "--allow-run-as-root", "-n", 2, CURRENT / "python"]
horovodrun = [WITH_MXNET / "horovodrun", "--gloo", "--network-interface=lo", "-np=2"]

TABLES = {
    "collectives": Table(
        "Collectives on 2 ranks",
        ["collectives.py", "everything"],
        [
            Job(hvdrun(), [OURS, "Gloo"]),
            Job(open_mpi, ["Open MPI"]),
            Job(mpich(CURRENT), ["MPICH"]),
            Job(mpich(WITH_HOROVOD), ["horovod"]),
        ],
    ),
    "dtypes": Table("Allreduce by dtype", ["collectives.py", "dtypes"], [Job(hvdrun(), [OURS])]),
    "crowded": Table(
        "More ranks than cores",
        ["collectives.py", "crowded"],
        [Job(hvdrun(ranks=n), [OURS, "Gloo"], f"{n} ranks") for n in (4, 8)],
        most_rounds=3,
    ),
    "scaling": Table("Growth", ["scaling.py"], [Job(hvdrun(), [])], most_rounds=3),
    "torch": Table(
        "A step on torch 2.13", ["torch_step.py"], [Job(hvdrun(), [OURS, ALONE, "DDP"])]
    ),
    "torch-horovod": steps("torch 2.1", "torch", WITH_HOROVOD, mpich(WITH_HOROVOD)),
    "tensorflow": steps("TensorFlow 2.15", "tensorflow", WITH_HOROVOD, mpich(WITH_HOROVOD)),
    "mxnet": steps("MXNet 1.9.1", "mxnet", WITH_MXNET, [*horovodrun, WITH_MXNET / "python"]),
    "transports": Table(
        "Allreduce over each transport, and over its library alone",
        ["collectives.py", "large"],
        [
            Job(hvdrun("--gloo"), [OURS, "Gloo"], "Gloo"),
            Job(hvdrun("--mpi"), [OURS, "MPICH"], "MPICH"),
            Job([*OPEN_MPI, *hvdrun("--mpi")], [OURS, "Open MPI"], "Open MPI"),
        ],
    ),
    "link": Table(
        "Allreduce on 2 hosts of 2 ranks, over 400 Mbit/s",
        ["link.py", "cable"],
        [Job(hvdrun("-H", "alpha:2,beta:2", ranks=4), [OURS, "Gloo"])],
        link="tbf rate 400mbit burst 256kb latency 50ms",
        most_rounds=3,
    ),
    "control": Table(
        "Control traffic to each rank in a step",
        ["control.py"],
        [Job(hvdrun("--gloo", ranks=n), [], f"{n} ranks") for n in (2, 4, 8, 16, 32)],
        most_rounds=1,
    ),
}
