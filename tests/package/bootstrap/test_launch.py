"""Telling launchers apart by their variables."""

import json
import os
import pty
import re
import shlex
import subprocess
import sys

import pytest

import hvdbind
import hvdbind.numpy as hvd
from harness.programs import HVDRUN, START, TIME_LIMIT, environment
from hvdbind.bootstrap.launch import recognise

SLURM_BATCH = {"SLURM_PROCID": "0", "SLURM_NTASKS": "7"}
SRUN = {
    "SLURM_PROCID": "6",
    "SLURM_STEP_NUM_TASKS": "7",
    "SLURM_LOCALID": "0",
    "SLURM_STEP_TASKS_PER_NODE": "2(x3),1",
    "SLURM_NODEID": "3",
}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "4"}
TORCHRUN = {"RANK": "1", "WORLD_SIZE": "3", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "3"}
BARE_ONE = {"RANK": "0", "WORLD_SIZE": "1"}
PALS = {"PALS_RANKID": "5", "PALS_LOCAL_RANKID": "1", "PALS_LOCAL_SIZE": "4"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ("python", 0, 1, 0, 1)),
        (SLURM_BATCH, ("python", 0, 1, 0, 1)),
        (SRUN, ("srun", 6, 7, 0, 1)),
        ({**SRUN, **OPEN_MPI}, ("mpirun", 2, 4, None, None)),
        ({**OPEN_MPI, **TORCHRUN, "TORCHELASTIC_RUN_ID": "x"}, ("torchrun", 1, 3, 1, 3)),
        ({"PMI_PORT": "host:1", "PMI_ID": "2"}, ("mpirun", 2, None, None, None)),
        ({"HOROVOD_RANK": " 1 ", "HOROVOD_SIZE": "2"}, ("horovodrun", 1, 2, None, None)),
        (PALS, ("mpirun", 5, None, 1, 4)),
        ({**PALS, "PMI_SIZE": "8"}, ("mpirun", 5, 8, 1, 4)),
        ({"ALPS_APP_PE": "3"}, ("mpirun", 3, None, None, None)),
        ({"PMI_RANK": "3"}, ("mpirun", 3, None, None, None)),
        ({"JSM_NAMESPACE_RANK": "1", "JSM_NAMESPACE_SIZE": "2"}, ("mpirun", 1, 2, None, None)),
        ({"FLUX_TASK_RANK": "1", "FLUX_JOB_SIZE": "2"}, ("mpirun", 1, 2, None, None)),
        (BARE_ONE, ("torchrun", 0, 1, None, None)),
        ({**BARE_ONE, **SRUN}, ("srun", 6, 7, 0, 1)),
        ({**BARE_ONE, **PALS}, ("mpirun", 5, None, 1, 4)),
        ({"RANK": "8"}, ("python", 0, 1, 0, 1)),
    ],
)
def test_the_innermost_launcher_wins(variables, expected):
    assert recognise(variables)[:5] == expected


@pytest.mark.parametrize(
    "single",
    [
        {"HOROVOD_RANK": "0", "HOROVOD_SIZE": "1"},
        {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "1"},
        {**BARE_ONE, "TORCHELASTIC_RUN_ID": "x"},
    ],
)
def test_a_launch_of_one_rank_wins_only_inside_a_larger_one(single):
    both = {**single, **SRUN}
    assert recognise(both, lambda: [both, SRUN, {}]).size == 1
    assert recognise(both, lambda: [both, single, {}]).size == 7
    with pytest.raises(ValueError, match=r"SIZE=1 says .* alone, .*SLURM_STEP_NUM_TASKS=7"):
        recognise(both, lambda: [both, {}])


def test_real_nesting_decides(programs):
    report = [sys.executable, "-c", "import hvdbind; print('size', hvdbind.topology().size)"]
    inner = ["env", *(f"{name}={value}" for name, value in OPEN_MPI.items()), *report]
    both = f"{shlex.join(report)}; {shlex.join(inner)}; true"
    ran = programs.run([*HVDRUN, "-np", "1", "sh", "-c", both], **SRUN)
    assert re.findall(r"size (\d)", ran.stdout) == ["1", "4"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_srun_counts_only_if_it_began_after_hvdrun(programs, ranks):
    """No ancestor of a task shows which came first, and none of a rank that ssh has started."""
    show = "import json, os; print(json.dumps(dict(os.environ)))"
    outer = {**SRUN, "SLURM_STEP_ID": "0"}
    ran = programs.run([*HVDRUN, "-np", str(ranks), sys.executable, "-c", show], **outer)
    variables = json.loads(ran.stdout.splitlines()[0].partition(":")[2])
    assert recognise(variables).size == ranks
    assert recognise({**variables, "SLURM_STEP_ID": "1"}).size == 7


def srun_on_one_node(rank):
    """The variables of `srun -n2`, in a job that no other test has."""
    step = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    node = {"SLURM_NODEID": "0", "SLURM_STEP_TASKS_PER_NODE": "2"}
    return {**step, **node, "SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)}


def test_srun_on_one_node_needs_no_mpi(programs):
    source = "hvd.init(); print(hvd.engine_name(), hvd.allgather_object(hvd.rank()))"
    program = programs.script(START + source)
    tasks = [programs.start(program, **srun_on_one_node(rank)) for rank in (0, 1)]
    assert [programs.finish(task).stdout for task in tasks] == ["shm [0, 1]\n"] * 2


@pytest.mark.parametrize(("is_typed", "size"), [(True, 1), (False, 2)])
def test_only_what_is_typed_at_the_prompt_of_srun_is_alone(is_typed, size):
    line = shlex.join([sys.executable, "-c", "import hvdbind; print(hvdbind.topology().size)"])
    keyboard, terminal = pty.openpty()
    with open(keyboard, "w", 1) as keys, open(terminal) as stdin:
        keys.write(f"{line}; exit\n")
        shown = subprocess.check_output(
            ["sh"] if is_typed else ["sh", "-c", f"{line}; exit"],
            stdin=stdin,
            env=environment(**srun_on_one_node(0), SLURM_PTY_PORT="1"),
            timeout=TIME_LIMIT,
            start_new_session=True,
        )
    assert int(shown) == size


@pytest.mark.parametrize(
    ("variables", "missing"),
    [
        ({"HOROVOD_RANK": "1"}, "HOROVOD_SIZE"),
        ({"HOROVOD_SIZE": "2"}, "HOROVOD_RANK"),
        ({"WORLD_SIZE": "2", "LOCAL_RANK": "0"}, "RANK"),
        ({"RANK": "1", "LOCAL_RANK": "1"}, "WORLD_SIZE"),
    ],
)
def test_half_a_launch_is_an_error(monkeypatch, variables, missing):
    monkeypatch.setattr(os, "environ", variables)
    with pytest.raises(ValueError, match=f"several ranks, but {missing} is not set"):
        hvd.init()
    assert not hvd.is_initialized()


@pytest.mark.parametrize("rank", ["two", "2"])
def test_a_bad_rank_names_its_variable(rank):
    with pytest.raises(ValueError, match="HOROVOD_RANK"):
        recognise({"HOROVOD_RANK": rank, "HOROVOD_SIZE": "2"})


def horovodrun(*numbers):
    fields = ["RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE"]
    return {f"HOROVOD_{field}": str(number) for field, number in zip(fields, numbers)}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (0, 1, 0, 1, 0, 1)),
        ({**SRUN, "SLURM_STEP_NUM_NODES": "4"}, (6, 7, 0, 1, 3, 4)),
        (
            {**TORCHRUN, "WORLD_SIZE": "6", "GROUP_RANK": "0", "GROUP_WORLD_SIZE": "2"},
            (1, 6, 1, 3, 0, 2),
        ),
        (horovodrun(3, 4, 1, 2, 1, 2), (3, 4, 1, 2, 1, 2)),
        (
            horovodrun(2, 3, 1, 2, 0, 1),
            (2, 3, 1, 2, None, None),
        ),  # the second of hosts with 1 and 2
        (OPEN_MPI, (2, 4, None, None, None, None)),
    ],
)
def test_topology_says_what_the_launcher_does_and_no_more(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert hvdbind.topology() == expected
