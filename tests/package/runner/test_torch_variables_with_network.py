"""torchrun's variables beside torchrun's own, across hosts and under mpiexec."""

import re

import pytest

from harness.network import ADDRESSES, CABLE
from harness.programs import HVDRUN, launcher
from harness.torchrun import TORCHRUN, environments

PLACE = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE")
SUMMING = """
    import os, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    print("sum", int(total), "at", os.environ["MASTER_ADDR"])
    dist.destroy_process_group()
    """


def test_none_is_missing_and_only_the_stores_differ(programs):
    chosen = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE")
    of_its_agent = ("TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_SIGNALS_TO_HANDLE")
    (plain,) = environments(programs, [])
    theirs = environments(programs, [*TORCHRUN, "--nproc-per-node=2", "--no-python"])
    for engine in ("shm", "mpi"):
        for their, our in zip(theirs, environments(programs, launcher(engine, 2))):
            names = set(their).difference(
                plain, of_its_agent, ["OMP_NUM_THREADS", "HVDBIND_PARENT"]
            )
            assert names >= {*PLACE, *chosen} and not names.difference(our)
            assert {name for name in names if our[name] != their[name]} <= set(chosen)


@pytest.mark.parametrize(
    ("engine", "first", "places"),
    [("mpi", "beta", "030202 131202 230112"), ("openmpi", "alpha", "030102 130212 231212")],
)
def test_mpis_ranks_learn_their_host_and_the_store(programs, network, engine, first, places):
    """Open MPI gives rank 0 to the launcher's host, wherever the list has that."""
    command = [*launcher(engine, "1+1", network), "-np", "3", "-H", "beta:2,alpha:1"]
    ranks = environments(programs, command, MASTER_ADDR="localhost")
    assert ["".join(own[name] for name in PLACE) for own in ranks] == places.split()
    ((address, port),) = {(own["MASTER_ADDR"], own["MASTER_PORT"]) for own in ranks}
    assert {own["GLOO_SOCKET_IFNAME"] for own in ranks} == {CABLE}
    assert address == ADDRESSES[first] and port != "29500"


@pytest.mark.parametrize(
    ("hosts", "first"), [("localhost,beta", "alpha"), ("beta,localhost", "beta")]
)
def test_gloo_forms_one_job_over_ssh(programs, network, hosts, first):
    hvdrun = [*network.on("alpha"), "env", "-uGLOO_SOCKET_IFNAME", *HVDRUN, *network.ssh_flags]
    ran = programs.run([*hvdrun, "-np", "2", "-H", hosts, *programs.script(SUMMING)])
    assert re.findall(r"sum (\d) at (.*)", ran.stdout) == [("3", ADDRESSES[first])] * 2
