"""Starting and ending jobs on the native engine."""

import sys

import pytest

from harness.programs import START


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


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}, "mpirun started 2 ranks"),
        ({"HOROVOD_RANK": "0", "HOROVOD_SIZE": "2"}, "hvdrun -np N"),
        ({"HVDBIND_ENGINE": "horovod"}, "Horovod has no binding for NumPy"),
        ({"HVDBIND_ENGINE": "fast"}, "HVDBIND_ENGINE must be one of"),
        ({"HOROVOD_STALL_CHECK_TIME_SECONDS": "soon"}, "must be a number"),
    ],
)
def test_a_job_that_cannot_form_never_runs_as_one_rank(programs, variables, message):
    ran = programs.run([sys.executable, "-c", f"{START}hvd.init()"], status=1, **variables)
    assert message in ran.stderr
