"""The timings of `make gpu`, beside whichever peers are installed: gpu_tables.py TABLE"""

from __future__ import annotations

import os
import shutil
import sys
from importlib.util import find_spec

from run import measure
from tables import OURS, Job, Table, hvdrun
from timing import ALONE

from harness.cards import REHEARSING
from harness.programs import VARIANTS

CPU_RANKS = 2 if REHEARSING else 8


def on_cards(model: str) -> Table:
    settings = [f"{name}={value}" for name, value in VARIANTS["cuda-nccl"].items()]
    launcher = ["env", *settings, *hvdrun()]
    # Apart, since nothing of ours overlaps beside a NCCL group of the program's own.
    jobs = [Job(launcher, [OURS, ALONE, "DDP on hvdbind"]), Job(launcher, ["DDP"])]
    return Table("2 ranks, with the host waiting after each step", ["cuda_step.py", model], jobs)


def on_cpus() -> Table:
    jobs = [Job(hvdrun(ranks=CPU_RANKS), [OURS, "Gloo"])]
    if find_spec("mpi4py") and (mpiexec := shutil.which("mpiexec")):
        as_root = ["OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1"]
        jobs.append(Job(["env", *as_root, mpiexec, "-n", CPU_RANKS, sys.executable], ["MPI"]))
    if find_spec("horovod") and (horovodrun := shutil.which("horovodrun")):
        jobs.append(Job([horovodrun, "-np", CPU_RANKS, sys.executable], ["horovod"]))
    return Table(f"{CPU_RANKS} ranks", ["collectives.py", "crowded"], jobs)


if __name__ == "__main__":
    if sys.argv[1] == "cpu" and len(os.sched_getaffinity(0)) < CPU_RANKS:
        print(f"SKIPPED: it needs {CPU_RANKS} cores.")
    else:
        table = on_cpus() if sys.argv[1] == "cpu" else on_cards(sys.argv[1])
        print(f"\n{table.title}\n\n{table.layout(measure(table))}")
