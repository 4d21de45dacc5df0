"""Recognises the launcher that started a process from the variables it set."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

# What our own launchers set, beside Horovod's variables.
JOB = "HVDBIND_JOB"
JOB_FOLDER = "HVDBIND_JOB_FOLDER"
HUB = "HVDBIND_HUB"
SECRET = "HVDBIND_SECRET"
WORKER = "HVDBIND_WORKER"  # only in an elastic job, where ranks change
GENERATION = "HVDBIND_GENERATION"


class HubAddress(NamedTuple):
    endpoints: str  # address:port, with commas between alternatives
    secret: str

    def variables(self) -> dict[str, str]:
        return {HUB: self.endpoints, SECRET: self.secret}

    def __repr__(self) -> str:
        return f"HubAddress({self.endpoints!r})"


class Launch(NamedTuple):
    """What a launcher says. None marks what it leaves unsaid."""

    launcher: str
    rank: int | None
    size: int | None
    local_rank: int | None = None
    local_size: int | None = None
    job: str | None = None  # the same on all ranks, and on no other job's
    folder: str | None = None  # hvdrun's, for the ledger
    node_rank: int | None = None
    node_count: int | None = None
    hub: HubAddress | None = None
    worker: int | None = None
    generation: int = 0

    @property
    def process(self) -> int | None:
        """The number by which the launcher knows this process."""
        return self.rank if self.worker is None else self.worker


ALONE = Launch("python", rank=0, size=1, local_rank=0, local_size=1)

_HOROVOD = ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE")
_TORCH = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_MPICH = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
_FIELDS = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")

# The launcher, the variables that give it away, and those that hold rank, size and their local
# forms. Launchers nest, so the usual inner ones come first.
_LAUNCHERS = [
    ("torchrun", ("TORCHELASTIC_RUN_ID", "RANK"), _TORCH),
    ("hvdrun", (JOB_FOLDER,), _HOROVOD),
    ("Ray", (JOB,), _HOROVOD),
    ("horovodrun", _HOROVOD[:2], _HOROVOD),
    ("mpirun", ("OMPI_COMM_WORLD_SIZE",), tuple(f"OMPI_COMM_WORLD_{f}" for f in _FIELDS)),
    ("mpirun", ("MV2_COMM_WORLD_SIZE",), tuple(f"MV2_COMM_WORLD_{f}" for f in _FIELDS)),
    ("mpirun", ("PMI_SIZE", "MPI_LOCALRANKID"), _MPICH),
    ("mpirun", ("PMI_PORT", "PMI_ID"), ("PMI_ID", *_MPICH[1:])),
    ("torchrun", _TORCH[:2], _TORCH),
    ("srun", ("SLURM_STEP_NUM_TASKS",), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")),
    ("mpirun", ("PMI_SIZE",), _MPICH),
    ("mpirun", ("PMIX_RANK",), ("PMIX_RANK", "PMIX_SIZE")),
]

_NODES = {
    **dict.fromkeys(["hvdrun", "Ray"], ("HVDBIND_NODE_RANK", "HVDBIND_NODE_COUNT")),
    "horovodrun": ("HOROVOD_CROSS_RANK", "HOROVOD_CROSS_SIZE"),
    "torchrun": ("GROUP_RANK", "GROUP_WORLD_SIZE"),
    "srun": ("SLURM_NODEID", "SLURM_STEP_NUM_NODES"),
}
_TORCH_JOB = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")


def recognise(environment: Mapping[str, str]) -> Launch:
    for launcher, marks, variables in _LAUNCHERS:
        if all(environment.get(mark) for mark in marks):
            numbers = [_number(environment, variable) for variable in variables]
            launch = Launch(launcher, *numbers)  # type: ignore[arg-type]
            if launch.rank is not None and launch.size is not None and launch.rank >= launch.size:
                raise ValueError(
                    f"{variables[0]}={launch.rank} does not fit {variables[1]}={launch.size}. "
                    "Ranks count from 0; correct or unset these variables."
                )
            return _add_nodes(_complete(launch, environment), environment)
    return ALONE


def _complete(launch: Launch, environment: Mapping[str, str]) -> Launch:
    if launch.launcher in ("hvdrun", "Ray"):
        return launch._replace(
            job=environment.get(JOB, ""),
            folder=environment.get(JOB_FOLDER),
            hub=HubAddress(environment[HUB], environment[SECRET]) if HUB in environment else None,
            worker=_number(environment, WORKER),
            generation=_number(environment, GENERATION) or 0,
        )
    if launch.launcher == "torchrun" and "MASTER_PORT" in environment:
        return launch._replace(job=" ".join(environment.get(name, "") for name in _TORCH_JOB))
    if launch.launcher == "srun":
        tasks = _tasks_per_node(environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
        node = _number(environment, "SLURM_NODEID")
        if node is not None and node < len(tasks):
            return launch._replace(local_size=tasks[node])
    return launch


def _add_nodes(launch: Launch, environment: Mapping[str, str]) -> Launch:
    if launch.launcher not in _NODES:
        return launch
    rank, count = (_number(environment, variable) for variable in _NODES[launch.launcher])
    # Horovod's cross rank counts only the hosts that have this local rank.
    uneven = (count or 0) * (launch.local_size or 0) != launch.size
    if launch.launcher == "horovodrun" and launch.local_rank and uneven:
        return launch
    return launch._replace(node_rank=rank, node_count=count)


def _tasks_per_node(text: str) -> list[int]:
    """Expands Slurm's "2(x3),1" to [2, 2, 2, 1]."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]


def _number(environment: Mapping[str, str], name: str) -> int | None:
    text = environment.get(name, "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"{name} must be a whole number, not {text!r}. Correct or unset it.")
    return int(text) if text else None
