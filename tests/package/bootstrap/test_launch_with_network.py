"""One script forms the same job under every launcher."""

import shutil
import sys

import pytest

from harness.programs import HVDRUN, ON_OPEN_MPI, SCRIPTS, START, require
from harness.slurm import ON_THE_CABLE, start_slurm

PROGRAM = """
    import multiprocessing, pathlib, numpy as np, hvdbind.numpy as hvd
    hvd.init()

    def report(summed):
        place = hvd.size(), hvd.local_rank(), hvd.local_size(), hvd.cross_rank()
        pathlib.Path(f"{hvd.rank()}.rank").write_text(f"{hvd.engine_name()} {summed} {place}")

    if __name__ == "__main__":
        summed = int(hvd.allreduce(np.full(50_000, hvd.rank() + 1), op=hvd.Sum)[-1])
        if hvd.rank() == 2:  # through a worker, in which init() runs again
            worker = multiprocessing.get_context("spawn").Process(target=report, args=[summed])
            worker.start()
            worker.join()
        else:
            report(summed)
    """
MPIEXEC = [f"{SCRIPTS}/mpiexec", "-n", "3"]
MPIRUN = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-np", "3"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
ONE_HOST = ["(3, 0, 3, 0)", "(3, 1, 3, 0)", "(3, 2, 3, 0)"]
TWO_HOSTS = ["(3, 0, 2, 0)", "(3, 1, 2, 0)", "(3, 0, 1, 1)"]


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


@pytest.mark.parametrize("engine", ["auto", "mpi"])
def test_under_mpiexec_one_host_needs_no_coordinator_unless_mpi_is_named(programs, engine):
    program = """
        import numpy as np, psutil, hvdbind.numpy as hvd
        for _ in range(2):
            hvd.init()
            assert (hvd.engine_name(), hvd.mpi_enabled()) == ("mpi", True)
            for length in (1, 1, 50_000, 50_000):
                assert (hvd.allreduce(np.full(length, hvd.rank() + 1), op=hvd.Sum) == 6).all()
            if hvd.rank() == 0:
                print("has a child:", bool(psutil.Process().children()))
            hvd.shutdown()
        """
    ran = programs.run([*MPIEXEC, *programs.script(program)], HVDBIND_ENGINE=engine)
    assert ran.stdout.count(f"has a child: {engine == 'mpi'}") == 2


def test_a_rank_that_raises_ends_a_job_of_mpiexec_on_one_host(programs):
    program = """
        import numpy as np, hvdbind.numpy as hvd
        hvd.init()
        assert hvd.rank() != 1, "the cause"
        hvd.allreduce(np.ones(1))
        """
    assert "the cause" in programs.run([*MPIEXEC, *programs.script(program)], status=None).stderr


@pytest.mark.parametrize("mpiexec", [MPIEXEC, [*ON_OPEN_MPI, *MPIRUN]], ids=["MPICH", "Open MPI"])
def test_the_wait_for_mpi_to_start_has_limits_and_may_be_resumed(programs, mpiexec):
    require(MPIRUN[0] in mpiexec and not shutil.which(MPIRUN[0]) and "install openmpi-bin")
    source = """
from harness.second_init import init_after_a_timeout
init_after_a_timeout(0, "in MPI.*SHUTDOWN_TIME_SECONDS")
assert hvd.allgather_object(hvd.rank()) == [0, 1, 2]
rank = hvd.rank()
hvd.shutdown()
hvdbind.__version__ = f"9.{rank // 2}"
with pytest.raises(hvd.HorovodInternalError, match="9.0 on ranks 0, 1; 9.1 on rank 2"):
    hvd.init()
"""
    ran = programs.run([*mpiexec, *programs.script(START + source)])
    assert "hvdbind: init() has waited" in ran.stderr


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


def test_a_new_job_forms_after_torchrun_restarts(programs, network):
    """The store outlives the first attempt, and only the agent whose worker failed counts one.

    The workers are forked, since importing torch in agents and workers takes six times as long.
    """
    source = """
        import multiprocessing, os, numpy as np, torch.distributed as dist, hvdbind.numpy as hvd

        def work(rank, restarts, fails):
            os.environ.update(RANK=str(rank), TORCHELASTIC_RESTART_COUNT=str(restarts))
            hvd.init()
            assert hvd.allreduce(np.full(50_000, rank + 1), op=hvd.Sum)[-1] == 3
            os._exit(7) if fails else hvd.shutdown()

        store = dist.TCPStore("127.0.0.1", 0, is_master=True)
        os.environ.update(MASTER_PORT=str(store.port))
        fork = multiprocessing.get_context("fork")
        for counts, status in [((0, 0), 7), ((0, 1), 7), ((0, 1), 0)]:
            workers = [fork.Process(target=work, args=[r, counts[r], r * status]) for r in (1, 0)]
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join()
            assert [worker.exitcode for worker in workers] == [status, 0]
        """
    variables = {"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
    agent = {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    programs.run([*network.on("alpha"), *programs.script(source)], **variables, **agent)


def test_srun_on_two_hosts(programs, network):
    srun = [*start_slurm(programs, network), "srun", "--nodes=2", "--ntasks=3"]
    stale = {"RANK": "0", "WORLD_SIZE": "1"}
    programs.run([*srun, "--mpi=pmi2", *programs.script(PROGRAM)], **stale)
    check(programs, "mpi", TWO_HOSTS)
    alone = programs.run([*srun, "--mpi=none", *programs.script(PROGRAM)], None)
    assert "srun started 3 ranks, but MPICH" in alone.stderr and "--mpi=pmi2" in alone.stderr


@pytest.mark.parametrize("rank", ["0", "1"])
def test_an_mpi_that_does_not_know_crays_launcher_makes_no_lone_copies(programs, rank):
    ran = programs.python(PROGRAM, status=1, PALS_RANKID=rank)
    assert "mpirun started several ranks, but MPICH, which mpi4py uses, found 1" in ran.stderr


def test_without_mpi4py_there_are_no_lone_copies(programs):
    (programs.folder / "mpi4py.py").write_text("raise ImportError('not installed')")
    assert "pip install mpi4py" in programs.run([*MPIEXEC, *programs.script(PROGRAM)], None).stderr
    assert not list(programs.folder.glob("*.rank"))


def test_mpi4py_without_a_library_asks_for_one(programs):
    variables = {"PMI_RANK": "0", "PMI_SIZE": "2", "MPI4PY_LIBMPI": "libmissing.so"}
    said = programs.python(PROGRAM, status=1, **variables).stderr
    assert "takes an MPI library" in said and "pip install mpi4py" not in said
