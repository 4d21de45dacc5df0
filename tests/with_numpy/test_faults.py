"""Hurting real jobs. MPI's launchers end a job at once when a rank dies, so less is said there."""

import re
import signal
import time

import psutil
import pytest

from harness.programs import START, eventually, is_alive, launcher

without_mpi = pytest.mark.engines("shm", "gloo")
# Rank 1 notes the time and goes, while all are in the middle of large ops.
HURT = """
    import ctypes, pathlib, signal
    def go(*_):
        pathlib.Path("gone").write_text(repr(time.time()))
        {how}
    hvd.init()
    large, rank = np.empty(1 << 22), hvd.rank()
    if rank == 1:
        signal.signal(signal.SIGALRM, go)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
    try:
        while True:
            large[:] = rank
            assert (hvd.allreduce_(large, name="large", op=hvd.Sum)[::999] == 3).all()
    except hvd.HorovodInternalError as error:
        print(f"told after {{time.time() - float(pathlib.Path('gone').read_text()):.2f}} s:", error)
        raise
    """


@without_mpi
@pytest.mark.parametrize(
    ("how", "status", "last_words"),
    [
        ("os.kill(os.getpid(), 9)", 137, "rank 1 failed first: it was ended by signal 9 (Killed)."),
        ("ctypes.string_at(0)", 139, "it was ended by signal 11 (Segmentation fault)."),
        ("raise KeyError('the cause')", 1, "KeyError: 'the cause'"),
    ],
    ids=["killed", "crashes", "raises"],
)
def test_a_rank_that_goes_is_named_at_once(job, programs, how, status, last_words):
    ran = job(3, HURT.format(how=how), status=status)
    assert time.time() - float((programs.folder / "gone").read_text()) < 5
    told = re.findall(r"told after ([\d.]+) s: allreduce 'large' needs rank 1,", ran.stdout)
    assert len(told) == 2 and max(map(float, told)) < 1, ran.stdout
    assert any(line.endswith(last_words) for line in ran.stderr.splitlines()[-2:])


@pytest.mark.engines("mpi", "openmpi")
@pytest.mark.parametrize(
    ("how", "message"),
    [("os.kill(os.getpid(), 9)", "ignal 9"), ("raise KeyError('the cause')", "the cause")],
    ids=["killed", "raises"],
)
def test_a_rank_that_goes_ends_an_mpi_job(job, how, message):
    ran = job(3, HURT.format(how=how), status=None)
    assert message in ran.stdout + ran.stderr


def test_a_rank_that_exits_early(job):
    ran = job(2, "hvd.init(); hvd.rank() or hvd.allreduce(np.ones(1), name='x')", status=None)
    assert "allreduce 'x' needs rank 1, which has shut down or exited" in ran.stderr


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


def test_a_slow_rank_is_reported_once_with_the_callers(job):
    ran = job(
        3,
        """
        def late(): time.sleep(1.5); return hvd.allreduce(np.ones(1), name="late", op=hvd.Sum)
        def here(): return hvd.allreduce(np.ones(1), name="late", op=hvd.Sum)
        def there(): return hvd.allreduce(np.ones(1), name="late", op=hvd.Sum)
        hvd.init()
        assert [here, late, there][hvd.rank()]() == 3
        """,
        HOROVOD_STALL_CHECK_TIME_SECONDS="0.8",
    )
    (report,) = ran.stderr.splitlines()
    assert "waiting for rank 1 in allreduce 'late'" in report
    assert re.search(
        "rank 0 at .*program.py:4 in here; .* rank 2 at .*program.py:5 in there", report
    )


# Stopped after it has announced the op, so that its peer waits inside the transfer.
STOP = """
    import subprocess
    hvd.init()
    time.sleep(0 if hvd.rank() else 0.5)
    handle = hvd.allreduce_async(np.full(1 << 20, hvd.rank() + 1), name="late", op=hvd.Sum)
    if hvd.rank():
        time.sleep(0.1)
        open("stopped", "w").write(str(os.getpid()))
        subprocess.run("kill -STOP $PPID; sleep {}; kill -CONT $PPID", shell=True)
    assert hvd.synchronize(handle)[0] == 3
    """


def test_a_stopped_rank_is_reported_and_the_job_goes_on(job):
    ran = job(2, STOP.format(3), HOROVOD_STALL_CHECK_TIME_SECONDS="0.3")
    assert ran.stderr.count("waiting for rank 1 in allreduce 'late'; called by rank 0 at") == 1


def test_a_stall_can_end_the_job_and_the_stopped_rank(job, programs):
    ran = job(2, STOP.format(999), status=None, HOROVOD_STALL_SHUTDOWN_TIME_SECONDS="1")
    assert "SHUTDOWN_TIME_SECONDS: waiting for rank 1 in allreduce 'late'" in ran.stderr
    eventually(lambda: not is_alive(int((programs.folder / "stopped").read_text())), 5)


def test_a_certain_deadlock_is_an_error_and_an_uncertain_one_is_not(job):
    job(
        2,
        """
        import threading
        hvd.init()
        ours, theirs = "ab" if hvd.rank() else "ba"
        def call(name): return hvd.allreduce(np.ones(1), name=name, op=hvd.Sum)
        with pytest.raises(hvd.HorovodInternalError, match=(
            "Deadlock: rank 0 is at .*:6 in call, waiting for rank 1 in allreduce 'b'; rank 1 is"
        )):
            call(ours)
        if hvd.rank():
            threading.Timer(1.5, call, [theirs]).start()
        assert call(ours) == 2
        assert hvd.rank() or call(theirs) == 2
        """,
    )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "SIGKILL"])
def test_a_signal_to_the_launcher_ends_a_busy_job(programs, number):
    source = """
hvd.init()
open(f"{os.getpid()}.pid", "w").close()
while True:
    hvd.allreduce(np.ones(1 << 20))
"""
    process = programs.start([*launcher(programs.engine, 2), *programs.script(START + source)])
    ranks = programs.pids(2)
    family = ranks + [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
    process.send_signal(number)
    eventually(lambda: not any(map(is_alive, family)), seconds=5)
