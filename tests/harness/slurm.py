"""A real Slurm on two of the network's hosts: alpha with four CPUs, and beta with one."""

import shutil

from harness.network import CABLE
from harness.programs import environment, require

ON_THE_CABLE = {name: CABLE for name, value in environment().items() if value == "lo"}

_CONFIGURATION = """
ClusterName=test
SlurmctldHost=alpha
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
StateSaveLocation={folder}/state
SlurmdSpoolDir=/run
TmpFS=/run
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
NodeName=alpha CPUs=4
NodeName=beta CPUs=1
PartitionName=all Nodes=ALL Default=YES
"""


def start_slurm(programs, network):
    """Returns what to put before one of its commands. It lasts as long as `programs` does."""
    require(not shutil.which("slurmctld") and "install slurmctld, slurmd and slurm-client")
    folder = programs.folder
    (folder / "slurm.conf").write_text(_CONFIGURATION.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1")  # which stays unused
    variables = {"SLURM_CONF": folder / "slurm.conf", **ON_THE_CABLE}
    configured = ["env", *(f"{name}={value}" for name, value in variables.items())]
    for host, daemon in [("alpha", "slurmctld"), ("alpha", "slurmd"), ("beta", "slurmd")]:
        logged = ["sh", "-c", f"exec {daemon} -D >{host}-{daemon}.log 2>&1"]
        programs.start([*network.on(host), *configured, *logged])
    return [*network.on("alpha"), *configured]
