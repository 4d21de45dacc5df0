"""Which jobs get torchrun's variables, and what those say."""

import errno
import os
import sys

import pytest

import hvdbind
from harness.programs import HVDRUN, START
from harness.torchrun import environments
from hvdbind.bootstrap.launch import recognise
from hvdbind.compat import runner as horovod

OUTER = {"RANK": "5", "WORLD_SIZE": "9", "MASTER_ADDR": "outer", "MASTER_PORT": "7"}
OUTER_TORCHRUN = {**OUTER, "TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_USE_AGENT_STORE": "True"}
ELASTIC = ["--min-np", "2"]


def two_ranks(programs, *flags, **variables):
    return environments(programs, [*HVDRUN, "-np", "2", *flags], **variables)


@pytest.mark.parametrize("outer", [{}, OUTER, OUTER_TORCHRUN], ids=["alone", "bare", "torchrun"])
def test_the_ranks_get_a_place_and_a_store_of_their_own(programs, outer):
    ranks = two_ranks(programs, **outer)
    for rank, own in enumerate(ranks):
        assert (own["RANK"], own["WORLD_SIZE"]) == (str(rank), "2")
        assert (own["MASTER_ADDR"], own["TORCHELASTIC_USE_AGENT_STORE"]) == ("127.0.0.1", "False")
        assert own["MASTER_PORT"] == ranks[0]["MASTER_PORT"] != "7"
        assert recognise(own)[:3] == ("hvdrun", rank, 2)


def test_the_users_own_values_hold(programs):
    for own in two_ranks(programs, MASTER_ADDR="mine", MASTER_PORT="1234"):
        assert (own["MASTER_ADDR"], own["MASTER_PORT"]) == ("mine", "1234")
    for own in two_ranks(programs, "MASTER_PORT=1234", "LOCAL_RANK=-1", **OUTER_TORCHRUN):
        assert (own["MASTER_PORT"], own["LOCAL_RANK"]) == ("1234", "-1")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--as-horovod"], set()),
        (["--as-horovod", "--torch-distributed"], set(OUTER_TORCHRUN)),
        (["--as-horovod", "--as-torch"], set(OUTER_TORCHRUN)),
        ([*ELASTIC, "--as-torch"], {"RANK", "WORLD_SIZE"}),
        ([*ELASTIC, "--torch-distributed"], {"RANK", "WORLD_SIZE"}),
    ],
)
def test_other_jobs_get_them_on_request_and_keep_no_stale_one(programs, flags, expected):
    for rank, own in enumerate(two_ranks(programs, *flags, **OUTER_TORCHRUN)):
        assert set(OUTER_TORCHRUN).intersection(own) == expected
        assert own.get("RANK") in (None, str(rank))


def test_a_function_gets_them_unless_horovod_runs_it():
    assert hvdbind.run(os.getenv, ["RANK"]) == ["0", "1"]
    assert horovod.run(os.getenv, ["RANK"], num_proc=2) == [None, None]


def test_a_launcher_inside_the_job_still_counts(programs):
    own = two_ranks(programs)[1]
    torchrun = {"TORCHELASTIC_RUN_ID": "none", "RANK": "2", "WORLD_SIZE": "3"}
    assert recognise({**own, **torchrun})[:3] == ("torchrun", 2, 3)
    srun = {"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4"}
    assert recognise({**own, **srun})[:3] == ("srun", 3, 4)


def test_the_port_is_kept_for_the_store_and_is_not_open(programs):
    source = f"""
import psutil, socket
hvd.init()
endpoint = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
job = [psutil.Process(), *psutil.Process().parents()[:2]]
assert not [c for process in job for c in process.net_connections() if c.status == "LISTEN"]
with pytest.raises(ConnectionRefusedError):
    socket.create_connection(endpoint)
with socket.socket() as stranger, pytest.raises(OSError, match="{os.strerror(errno.EADDRINUSE)}"):
    stranger.bind(endpoint)
socket.create_server(endpoint).close()  # with SO_REUSEADDR, as torch does
"""
    programs.job(1, START + source)


def test_as_torch_refuses_the_horovod_engine(programs):
    command = [*HVDRUN, "-np", "2", "--as-torch", "--engine", "horovod", sys.executable]
    assert "--as-torch needs the native engine" in programs.run(command, status=2).stderr
