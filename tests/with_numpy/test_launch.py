"""Telling launchers apart by their variables."""

import os

import pytest

import hvdbind
from hvdbind.contract.launch import recognise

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
    ],
)
def test_the_innermost_launcher_wins(variables, expected):
    assert recognise(variables)[:5] == expected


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
