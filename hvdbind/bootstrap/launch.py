"""Recognises the launcher that started a process from the variables it set.

Where launchers nest, the processes that started this one show which is the inner one.
"""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Callable, NamedTuple

# What our own launchers set, beside Horovod's variables.
JOB = "HVDBIND_JOB"
AGENT = "HVDBIND_AGENT"
COORDINATOR = "HVDBIND_COORDINATOR"
SECRET = "HVDBIND_SECRET"
WORKER = "HVDBIND_WORKER"  # only in an elastic job, where ranks change
GENERATION = "HVDBIND_GENERATION"
OUTER = "HVDBIND_OUTER"  # the launches that hvdrun itself runs in, as `fingerprints` gives them
RUN_ID = "TORCHELASTIC_RUN_ID"
OUR_RUN = "hvdrun-"  # starts a RUN_ID where hvdrun has set torchrun's variables

# A word of a command that gives a prompt: a shell, a Python, or a flag that names no program.
_PROMPT_WORD = re.compile(r"-?(ba|da|fi|k|t?c|z)?sh|i?python[\d.]*|-[ilqu]+|--[a-z-]+")


class CoordinatorAddress(NamedTuple):
    endpoints: str  # address:port, with commas between alternatives
    secret: str

    def variables(self) -> dict[str, str]:
        return {COORDINATOR: self.endpoints, SECRET: self.secret}

    def __repr__(self) -> str:
        return f"CoordinatorAddress({self.endpoints!r})"


class Launch(NamedTuple):
    """What a launcher says. None marks what it leaves unsaid."""

    launcher: str
    rank: int | None
    size: int | None
    local_rank: int | None = None
    local_size: int | None = None
    job: str | None = None  # the same on all ranks, and on no other job's
    agent: str | None = None  # the address of hvdrun's on this host
    node_rank: int | None = None
    node_count: int | None = None
    coordinator: CoordinatorAddress | None = None
    worker: int | None = None
    generation: int = 0
    neighbours: tuple[int, ...] = ()  # the ranks on this host
    offers_mpi: bool = False  # whether MPI can connect its ranks

    @property
    def process(self) -> int | None:
        """The number by which the launcher knows this process."""
        return self.rank if self.worker is None else self.worker

    def fits(self, size: int) -> bool:
        """Whether all that the launcher says can be true of a job of that size."""
        least = max((self.rank or 0) + 1, self.local_size or 1)
        return self.size in (None, size) and least <= size


ALONE = Launch("python", rank=0, size=1, local_rank=0, local_size=1)

_HOROVOD = ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE")
_TORCH = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_MPICH = ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
_FIELDS = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
_SLURM = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
_SLURM_STEP = ("SLURM_JOB_ID", "SLURM_STEP_ID")
_PMI = ("PMI_RANK", "PMI_FD", "PMI_CONTROL_PORT", "PMIX_RANK")  # any of which `srun --mpi` sets
_PALS = ("PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE")
_JSRUN = tuple(f"JSM_NAMESPACE_{field}" for field in _FIELDS)
_FLUX = ("FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID")


class _Signs(NamedTuple):
    launcher: str
    marks: tuple[str, ...]  # the variables that give it away
    variables: tuple[str, ...]  # those that hold rank, size and their local forms

    def are_in(self, environment: Mapping[str, str]) -> bool:
        return all(environment.get(mark) for mark in self.marks)

    def agree(self, one: Mapping[str, str], other: Mapping[str, str]) -> bool:
        return all(one.get(mark) == other.get(mark) for mark in self.marks)

    def fingerprint(self, environment: Mapping[str, str]) -> str:
        names = (*self.marks, *self.variables, *_SLURM_STEP)
        return f"{zlib.crc32(ascii([environment.get(name) for name in names]).encode()):x}"


_BARE_TORCH = _Signs("torchrun", _TORCH[:2], _TORCH)  # which scripts and images set by hand too

# Launchers nest, so the usual inner ones come first. "mpirun" is any whose ranks meet through MPI.
_LAUNCHERS = [
    _Signs("torchrun", (RUN_ID, "RANK"), _TORCH),
    _Signs("hvdrun", (AGENT,), _HOROVOD),
    _Signs("Ray", (JOB,), _HOROVOD),
    _Signs("horovodrun", _HOROVOD[:2], _HOROVOD),
    _Signs("mpirun", ("OMPI_COMM_WORLD_SIZE",), tuple(f"OMPI_COMM_WORLD_{f}" for f in _FIELDS)),
    _Signs("mpirun", ("MV2_COMM_WORLD_SIZE",), tuple(f"MV2_COMM_WORLD_{f}" for f in _FIELDS)),
    _Signs("mpirun", ("PMI_SIZE", "MPI_LOCALRANKID"), _MPICH),
    _Signs("mpirun", ("PMI_PORT", "PMI_ID"), ("PMI_ID", *_MPICH[1:])),
    _BARE_TORCH,
    _Signs("mpirun", _PALS[:1], _PALS),
    _Signs("srun", ("SLURM_STEP_NUM_TASKS",), _SLURM),
    _Signs("mpirun", ("PMI_SIZE",), _MPICH),
    _Signs("mpirun", _JSRUN[:2], _JSRUN),
    _Signs("mpirun", _FLUX[:2], _FLUX),
    _Signs("mpirun", ("PMIX_RANK",), ("PMIX_RANK", "PMIX_SIZE")),
    _Signs("mpirun", ("PMI_RANK",), _MPICH),
    _Signs("mpirun", ("ALPS_APP_PE",), ("ALPS_APP_PE", "PMI_SIZE")),  # Cray's aprun
]

_NODES = {
    **dict.fromkeys(["hvdrun", "Ray"], ("HVDBIND_NODE_RANK", "HVDBIND_NODE_COUNT")),
    "horovodrun": ("HOROVOD_CROSS_RANK", "HOROVOD_CROSS_SIZE"),
    "torchrun": ("GROUP_RANK", "GROUP_WORLD_SIZE"),
    "srun": ("SLURM_NODEID", "SLURM_STEP_NUM_NODES"),
}
# Without the restart count, on which torchrun's agents differ.
_TORCH_JOB = ("MASTER_ADDR", "MASTER_PORT", RUN_ID)

Ancestors = Callable[[], Sequence[Mapping[str, str]]]  # their environments


def recognise(
    environment: Mapping[str, str],
    ancestors: Ancestors = tuple,
    is_at_prompt: Callable[[], bool] = bool,
) -> Launch:
    found = [signs for signs in _LAUNCHERS if signs.are_in(environment)]
    if not found:
        return ALONE
    if environment.get(RUN_ID, "").startswith(OUR_RUN):
        found = [signs for signs in found if signs.launcher != "torchrun"] or found
    while len(found) > 1 and _is_stale(found[0], found[1:], environment, ancestors):
        # hvdrun's variables, for one, would also pass for Ray's and for horovodrun's.
        found = [signs for signs in found if signs.variables != found[0].variables]
    if found[0].launcher == "srun" and is_at_prompt():
        return ALONE
    return _add_nodes(_complete(_read(found[0], environment), environment), environment)


def fingerprints(environment: Mapping[str, str]) -> str:
    """A word for each launch that the environment tells of."""
    found = (signs for signs in _LAUNCHERS if signs.are_in(environment))
    return " ".join(signs.fingerprint(environment) for signs in found)


def _read(signs: _Signs, environment: Mapping[str, str]) -> Launch:
    numbers = [_number(environment, variable) for variable in signs.variables]
    launch = Launch(signs.launcher, *numbers)  # type: ignore[arg-type]
    if launch.rank is not None and launch.size is not None and launch.rank >= launch.size:
        raise ValueError(
            f"{signs.variables[0]}={launch.rank} does not fit {signs.variables[1]}={launch.size}. "
            "Ranks count from 0; correct or unset these variables."
        )
    return launch


def _is_stale(
    signs: _Signs, others: list[_Signs], environment: Mapping[str, str], ancestors: Ancestors
) -> bool:
    """Whether a launch only lingers around another, whose ranks it would set apart.

    It may just as well be inside that one, as in `srun -n4 hvdrun -np 1`. The outer launcher is
    the one whose variables some ancestor has without those of the other. srun's tasks descend from
    a daemon that has neither, so hvdrun also says which launches were there before it.
    """
    if _read(signs, environment).size != 1:
        # The order of `_LAUNCHERS` decides, except that hvdrun's ranks may start srun.
        others = [o for o in others if (signs.launcher, o.launcher) == ("hvdrun", "srun")]
        if not others:
            return False
    if signs is _BARE_TORCH:
        return True
    rival = next((o for o in others if _say_several(o, environment)), None)
    if rival is None:
        return False
    for ancestor in ancestors():
        has_own, has_rivals = signs.agree(ancestor, environment), rival.agree(ancestor, environment)
        if has_own != has_rivals:
            return has_own
    if signs.launcher == "hvdrun" and OUTER in environment:
        return rival.fingerprint(environment) not in environment[OUTER].split()
    if signs.launcher in ("hvdrun", "Ray"):  # Ray's ranks get their variables after they start
        return False
    said = ", ".join(f"{name}={environment[name]}" for name in rival.marks)
    raise ValueError(
        f"{signs.variables[1]}=1 says that this process is alone, but {rival.launcher}'s variables "
        f"({said}) say that it is one of several. Unset those that are left over: "
        f"{' and '.join(signs.marks)} for one job, or the others for separate jobs."
    )


def _say_several(signs: _Signs, environment: Mapping[str, str]) -> bool:
    with suppress(ValueError):  # an outer launcher's variables need not make sense here
        return not _read(signs, environment).fits(1)
    return False


def check_alone(environment: Mapping[str, str]) -> None:
    """Raises if half of a launcher's variables say that the process is one of several.

    RANK and WORLD_SIZE are common words, so each counts only beside a more telling one.
    """
    like_torch = environment.get("LOCAL_RANK") or environment.get("NODE_RANK")
    for rank, size, *_ in [_HOROVOD, _TORCH] if like_torch else [_HOROVOD]:
        for given, missing, when_alone in [(rank, size, 0), (size, rank, 1)]:
            if _number(environment, given) not in (None, when_alone):
                raise ValueError(
                    f"{given}={environment[given]} says that there are several ranks, but "
                    f"{missing} is not set. Set both or neither, or start the job with hvdrun."
                )


def _complete(launch: Launch, environment: Mapping[str, str]) -> Launch:
    if launch.launcher in ("hvdrun", "Ray"):
        return launch._replace(
            job=environment.get(JOB, ""),
            agent=environment.get(AGENT),
            coordinator=CoordinatorAddress(environment[COORDINATOR], environment[SECRET])
            if COORDINATOR in environment
            else None,
            worker=_number(environment, WORKER),
            generation=_number(environment, GENERATION) or 0,
        )
    if launch.launcher == "torchrun" and "MASTER_PORT" in environment:
        return launch._replace(job=" ".join(environment.get(name, "") for name in _TORCH_JOB))
    if launch.launcher == "srun":
        return _complete_srun(launch, environment)
    return launch._replace(offers_mpi=launch.launcher == "mpirun")


def _complete_srun(launch: Launch, environment: Mapping[str, str]) -> Launch:
    tasks = _tasks_per_node(environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
    node = _number(environment, "SLURM_NODEID")
    step = [environment.get(name, "") for name in _SLURM_STEP]
    return launch._replace(
        local_size=tasks[node] if node is not None and node < len(tasks) else None,
        job=f"Slurm {'.'.join(step)}" if all(step) else None,
        neighbours=tuple(map(int, re.findall(r"\d+", environment.get("SLURM_GTIDS", "")))),
        offers_mpi=any(name in environment for name in _PMI),
    )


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


@cache
def ancestor_environments() -> list[dict[str, str]]:
    """As each ancestor began. The parent's is first, and they end at one that we may not read."""
    return [environment for _, environment in _lineage(os.getppid())]


def launcher_pid(launch: Launch) -> int:
    """The nearest ancestor that is no part of this rank. A job of one rank is its own launcher."""
    if launch.size == 1:
        return os.getpid()
    for process, environment in _lineage(os.getppid()):
        with suppress(ValueError):
            if recognise(environment)[:2] == launch[:2]:
                continue
        return int(process.name)
    return os.getppid()


@cache
def is_under_srun_prompt() -> bool:
    """Whether `srun --pty` has started a prompt, and this process is that or descends from it.

    srun starts that command for each of its tasks, but only the first gets a terminal. The others
    read no input and end, so whatever is typed at the prompt runs alone.
    """
    with suppress(OSError):
        for process, environment in _lineage(os.getpid()):
            if "SLURM_PTY_PORT" not in environment:
                break
            words = filter(None, _read_strings(process / "cmdline"))
            is_prompt = all(_PROMPT_WORD.fullmatch(os.path.basename(word)) for word in words)
            if is_prompt and os.readlink(process / "fd" / "0").startswith("/dev/pts/"):
                return True
    return False


def _lineage(pid: int) -> Iterator[tuple[Path, dict[str, str]]]:
    """A process and its ancestors, each as its folder in /proc and its first environment."""
    process = Path("/proc", str(pid))
    with suppress(OSError):
        while True:
            yield (
                process,
                dict(each.partition("=")[::2] for each in _read_strings(process / "environ")),
            )
            _state, parent, *_ = (process / "stat").read_bytes().rpartition(b")")[2].split()
            process = Path("/proc", parent.decode())


def _read_strings(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).split("\0")
