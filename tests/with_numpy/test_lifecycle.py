"""Starting and ending jobs on the native engine."""

import sys
from textwrap import dedent

import pytest

START = "import os, sys, time, numpy as np, pytest, hvdbind.numpy as hvd\n"


@pytest.fixture
def job(programs):
    return lambda size, source, **options: programs.job(size, START + dedent(source), **options)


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


def test_comm_forms_a_job_of_the_listed_ranks(job):
    job(
        3,
        """
        launched = int(os.environ["HOROVOD_RANK"])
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


def test_a_forked_child_knows_its_rank_and_leaves_the_job_alone(job):
    job(
        2,
        """
        hvd.init()
        rank = hvd.rank()
        if (child := os.fork()) == 0:
            assert hvd.rank() == rank
            with pytest.raises(hvd.HorovodInternalError, match="forked"):
                hvd.barrier()
            sys.exit()  # with exit handlers
        assert os.waitpid(child, 0)[1] == 0
        time.sleep(0.3)
        assert hvd.allreduce(np.full(100_000, rank + 1), op=hvd.Sum)[-1] == 3
        """,
    )


def test_exit_with_ops_in_flight(job):
    ran = job(
        2,
        """
        hvd.init()
        for number in range(20):
            hvd.allreduce_async_(np.ones(1 << 20), name=f"{number}.{number % 2 and hvd.rank()}")
        """,
    )
    assert ran.stderr == ""


def test_a_killed_rank_is_named_even_in_the_middle_of_an_op(job):
    ran = job(
        3,
        """
        import threading
        hvd.init()
        if hvd.rank() == 1:
            threading.Timer(0.3, os.kill, [os.getpid(), 9]).start()
        large = np.ones(1 << 23)
        with pytest.raises(hvd.HorovodInternalError, match="needs rank 1, which has died"):
            while True:
                hvd.allreduce_(large)
        print("told")
        """,
        status=137,
    )
    assert ran.stdout.count("told") == 2
    assert "rank 1 failed first: it was ended by signal 9" in ran.stderr


@pytest.mark.parametrize(
    "absence",
    [
        "time.sleep(1.5)",
        # Stopped after it has announced the op, so that its peer waits inside the transfer.
        "handle = start(); time.sleep(0.1); stop_for(1.5)",
    ],
)
def test_a_stall_is_reported_and_the_job_goes_on(job, absence):
    ran = job(
        2,
        f"""
        import subprocess
        def start():
            return hvd.allreduce_async(np.full(100_000, hvd.rank() + 1), name="late", op=hvd.Sum)
        def stop_for(seconds):
            subprocess.run(f"kill -STOP $PPID; sleep {{seconds}}; kill -CONT $PPID", shell=True)
        hvd.init()
        handle = None
        if hvd.rank() == 1:
            {absence}
        else:
            time.sleep(0.5)
        assert hvd.synchronize(handle or start())[0] == 3
        """,
        HOROVOD_STALL_CHECK_TIME_SECONDS="0.3",
    )
    assert ran.stderr.count("waiting for rank 1 in allreduce 'late'") == 1


def test_a_stall_can_end_the_job(job):
    source = "hvd.init(); time.sleep(100 * hvd.rank()); hvd.barrier()"
    ran = job(2, source, status=1, HOROVOD_STALL_SHUTDOWN_TIME_SECONDS="1")
    assert "waiting for rank 1 in barrier" in ran.stderr


def test_a_rank_that_never_calls_init(job):
    ran = job(2, "os.environ['HOROVOD_RANK'] == '1' or hvd.init()", status=1)
    assert "rank 1 exited without calling init()" in ran.stderr


def test_no_room_in_shared_memory(job):
    """A file size limit makes the reservation fail as a full /dev/shm does, without root."""
    source = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999)); hvd.init()"
    ran = job(2, source, status=1)
    assert "Cannot reserve 2.0 MiB in /dev/shm" in ran.stderr and "--shm-size" in ran.stderr


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PMI_RANK": "0", "PMI_SIZE": "2"}, "mpirun started 2 ranks"),
        ({"HOROVOD_RANK": "0", "HOROVOD_SIZE": "2"}, "hvdrun -np N"),
        ({"HVDBIND_ENGINE": "horovod"}, "Horovod has no binding for NumPy"),
        ({"HVDBIND_ENGINE": "fast"}, "HVDBIND_ENGINE must be one of"),
        ({"HOROVOD_STALL_CHECK_TIME_SECONDS": "soon"}, "must be a number"),
    ],
)
def test_a_job_that_cannot_form_never_runs_as_one_rank(programs, variables, message):
    ran = programs.run([sys.executable, "-c", f"{START}hvd.init()"], status=1, **variables)
    assert message in ran.stderr
