"""What a stall's report and a failed job's last message learn from the other ranks."""

import re
import socket

import pytest

from harness.programs import START, launcher
from harness.status import STUCK, await_stuck, last_message

pytestmark = pytest.mark.engines("shm")

DISAGREE = "The first op on which the ranks disagree: "


def test_a_stall_report_has_the_host_the_pid_and_the_stack(programs):
    command = [*launcher("shm", 3), *programs.script(STUCK)]
    job = programs.start(command, HOW="gil", HOROVOD_STALL_CHECK_TIME_SECONDS="4")
    pid = await_stuck(programs, 3)[2]
    lines = iter(job.stderr.readline, b"")
    next(line for line in lines if b"waiting for rank 2 in allreduce 'loss'" in line)
    place, *frames = (next(lines).decode() for _ in range(3))
    assert re.search(r"Rank 2 is in `load_batch` \(program.py:\d+\) on host ", place)
    assert place.endswith(f"{socket.gethostname()}, pid {pid}:\n")
    assert [frame.split()[-1] for frame in frames] == ["<module>", "load_batch"]
    (programs.folder / "go").touch()
    programs.finish(job)


@pytest.mark.parametrize(
    ("odd", "expected"),
    [
        (
            "hvd.broadcast(np.ones(2), 0, name='x')",
            "ranks 0, 2 called allreduce 'loss' of float64[3]; "
            "rank 1 called broadcast 'x' of float64[2].",
        ),
        (
            "hvd.allreduce(np.ones(3), name='loss', op=hvd.Max)",
            "ranks 0, 2 called allreduce 'loss' of float64[3]; "
            "rank 1 called allreduce 'loss' of float64[3] with other arguments.",
        ),
        (
            "os.kill(os.getpid(), 9)",
            "ranks 0, 2 called allreduce 'loss' of float64[3]; "
            "rank 1 called nothing after allreduce 'step 4999'.",
        ),
    ],
    ids=["another op", "another argument", "no op"],
)
def test_the_last_message_gives_the_first_op_on_which_the_ranks_disagree(job, odd, expected):
    """There have been more ops than the history holds."""
    source = f"""
        hvd.init()
        for step in range(5_000):
            hvd.allreduce(np.ones(1), name=f"step {{step}}")
        if hvd.rank() == 1:
            time.sleep(0.5)
            {odd}
        hvd.allreduce(np.ones(3), name="loss")
        """
    assert DISAGREE + expected in last_message(job(3, source, status=None))


def test_an_op_that_one_rank_alone_began_comes_before_the_one_that_failed(job):
    source = """
        hvd.init()
        if hvd.rank():
            hvd.allreduce_async(np.ones(1, np.int32), name="metric\\x1b")
        hvd.allreduce(np.ones(1), name="fine")
        hvd.allreduce(np.ones(1 + hvd.rank()), name="last")
        """
    said = last_message(job(2, source, status=None))
    assert r"rank 1 called allreduce 'metric\x1b' of int32[1]." in said


def test_a_job_that_handles_its_error_or_fails_in_its_own_code_hears_nothing(programs):
    source = """
hvd.init()
if os.environ["OWN"]:
    raise KeyError
with pytest.raises(hvd.HorovodInternalError):
    hvd.allreduce(np.ones(1 + hvd.rank()))
"""
    assert DISAGREE not in programs.job(2, START + source, OWN="").stderr
    assert DISAGREE not in programs.job(2, START + source, status=1, OWN="1").stderr
