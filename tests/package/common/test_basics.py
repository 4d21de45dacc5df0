"""Starting and ending jobs on the native engine."""

import os
import re
import sys

import pytest

from harness.programs import START, launcher, require
from hvdbind.bootstrap import host


def test_plain_python_is_a_quiet_job_of_one_rank(programs):
    ran = programs.python(
        """
        import sys, hvdbind, hvdbind.common
        assert not {"torch", "tensorflow", "mxnet", "horovod"} & set(sys.modules)
        import numpy as np, pytest, hvdbind.numpy as hvd
        for early in [hvd.rank, hvd.size, hvd.join, lambda: hvd.allreduce(np.ones(1))]:
            with pytest.raises(ValueError, match="^Horovod has not been initialized"):
                early()
        hvd.init()
        print(hvd.rank(), hvd.size(), hvd.allreduce(np.array([3]), op=hvd.Sum))
        """
    )
    assert (ran.stdout, ran.stderr) == ("0 1 [3]\n", "")


def test_init_after_shutdown(job):
    job(
        3,
        """
        for turn in range(5):
            pair = hvd.ProcessSet([0, 2])
            hvd.init(process_sets=[pair])
            assert hvd.allreduce(np.array(turn + hvd.rank()), op=hvd.Sum) == 3 * turn + 3
            if pair.included():
                assert hvd.allgather_object(hvd.rank(), process_set=pair) == [0, 2]
            hvd.shutdown()
            assert not hvd.is_initialized() and pair.process_set_id is None
        """,
    )


@pytest.mark.engines("shm", "gloo")
def test_comm_forms_a_job_of_the_listed_ranks(job):
    job(
        3,
        """
        launched = hvdbind.topology().rank
        if launched != 1:
            hvd.init(comm=[2, 0])
            assert hvd.allgather_object(launched) == [2, 0]
        """,
    )


def test_a_rank_that_finishes_fails_only_the_ops_that_need_it(job):
    job(
        3,
        """
        pair = hvd.ProcessSet([1, 2])
        hvd.init(process_sets=[pair])
        if hvd.rank() == 0:
            sys.exit()
        with pytest.raises(hvd.HorovodInternalError, match="needs rank 0, which has shut down"):
            hvd.barrier()
        for _ in range(400):  # more than the log holds, so its place there must be given up
            assert hvd.allreduce(np.full(500, hvd.rank()), op=hvd.Sum, process_set=pair)[-1] == 3
        """,
    )


@pytest.mark.engines("shm", "gloo")
def test_a_rank_that_never_calls_init(job):
    ran = job(2, "os.environ['HOROVOD_RANK'] == '1' or hvd.init()", status=1)
    assert "rank 1 exited without calling init()" in ran.stderr


@pytest.mark.engines("shm")
def test_no_room_in_shared_memory(job):
    """A file size limit makes the reservation fail as a full /dev/shm does, without root."""
    source = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999)); hvd.init()"
    ran = job(2, source, status=1)
    assert "Cannot reserve 2.0 MiB in /dev/shm" in ran.stderr and "--shm-size" in ran.stderr


@pytest.mark.engines("shm")
def test_no_folder_needs_to_be_writable(programs):
    require(os.geteuid() and "a mount namespace needs root")
    source = """
for size in (2, 1):
    hvd.init(comm=None if size == 2 else [hvdbind.topology().rank])
    launched = hvdbind.topology().rank
    total = hvd.allreduce(np.full(100_000, launched + 1), op=hvd.Sum)[-1]
    assert total == (3 if size == 2 else launched + 1)
    hvd.shutdown()
"""
    # Only in the rank's own namespace. What is in those folders stays readable.
    lock = 'for d in /dev/shm /tmp /var/tmp "$PWD"; do mount -o bind,ro "$d" "$d"; done; cd "$PWD"'
    locked = ["unshare", "--mount", "sh", "-ec", f'{lock}; TMPDIR=/tmp exec "$@"', "sh"]
    programs.run([*launcher("shm", 2), *locked, *programs.script(START + source)])


@pytest.mark.engines("shm", "gloo")
def test_a_wait_in_init_is_reported_once_even_if_rank_0_is_stopped(job):
    source = """
        import logging, pathlib, signal, threading
        rank = hvdbind.topology().rank
        hvd.init()
        pids = hvd.allgather_object(os.getpid())
        hvd.shutdown()
        os.environ["HOROVOD_STALL_CHECK_TIME_SECONDS"] = "0.4"
        def note(record):
            if "init() has waited" in record.getMessage():
                with open(turn, "a") as reports:
                    print(rank, record.getMessage(), file=reports)
        logging.getLogger("hvdbind").addFilter(note)
        for turn in ("ordinary", "stopped"):
            if rank == 0 and turn == "stopped":
                threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGSTOP]).start()
            if rank == 2:
                while not os.path.exists(turn):
                    time.sleep(0.01)
                time.sleep(0.6 * (turn == "ordinary"))  # enough for a second report
                print(turn, pathlib.Path(turn).read_text().splitlines())
                os.kill(pids[0], signal.SIGCONT)
            hvd.init()
            assert hvd.allreduce(np.array(rank + 1), op=hvd.Sum) == 6
            hvd.shutdown()
        """
    said = job(3, source).stdout
    assert re.search(r"ordinary \['\d hvdbind: init\(\) has waited \d+ s for rank 2.'\]", said)
    assert re.search(r"stopped \['1 hvdbind: init\(\) has waited \d+ s for rank [02].'\]", said)


def test_a_job_that_cannot_form_never_runs_as_one_rank(programs):
    source = """
original = dict(os.environ)
for variables, message in [
    ({"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}, "mpirun started 2 ranks"),
    ({"PALS_RANKID": "1"}, "mpirun started several ranks"),
    ({"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4", "RANK": "0", "WORLD_SIZE": "1"},
        "srun started 4 ranks"),
    ({"HOROVOD_RANK": "0", "HOROVOD_SIZE": "2"}, "hvdrun -np N"),
    ({"HVDBIND_ENGINE": "horovod"}, "Horovod has no binding for NumPy"),
    ({"HVDBIND_ENGINE": "fast"}, "HVDBIND_ENGINE must be one of"),
    ({"HOROVOD_STALL_CHECK_TIME_SECONDS": "soon"}, "must be a number"),
    ({"HVDBIND_PARENT": "me"}, "HVDBIND_PARENT is for hvdbind to set"),
]:
    os.environ.update(variables)
    with pytest.raises((hvd.HorovodInternalError, ValueError), match=message):
        hvd.init()
    assert not hvd.is_initialized()
    os.environ.clear()
    os.environ.update(original)
hvd.init()
os.environ.update(RANK="1", WORLD_SIZE="2")
with pytest.raises(hvd.HorovodInternalError, match="job of one rank before torchrun's variables"):
    hvd.init()
"""
    programs.python(START + source)


@pytest.mark.parametrize(
    ("flags", "source", "typed", "failing"),
    [
        ([], "1 / 0", "", True),
        ([], "code.InteractiveConsole().push('1 / 0')", "", False),
        ([], "sys.last_value = KeyError()", "", False),
        ([], "code.interact(); 1 / 0", "[][0]", True),
        (["-i"], "1 / 0", "", False),
        (["-i"], "", "1 / 0", False),
    ],
)
def test_only_an_exception_that_ends_the_program_is_a_failure(
    programs, flags, source, typed, failing
):
    """Without the package, whose import would take most of the time."""
    start = (
        "import atexit, code, runpy, sys;"
        f"ask = runpy.run_path({host.__file__!r})['is_failing'];"
        "atexit.register(lambda: print('failing:', ask()))"
    )
    process = programs.start([sys.executable, "-S", *flags, "-c", f"{start}\n{source}"])
    ran = programs.finish(process, int(failing), f"{typed}\n".encode())
    assert f"failing: {failing}" in ran.stdout
