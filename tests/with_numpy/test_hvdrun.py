"""The launcher, as its users meet it."""

import os
import signal
import sys
from pathlib import Path

import pytest

from harness.programs import HVDRUN, eventually, is_alive

ECHO = "import os, sys; print(os.environ['HOROVOD_RANK'], os.environ['HOROVOD_SIZE'], sys.argv[1:])"
# Notes its own id, its children's and the job's folder, then outstays the test.
LINGER = """
    import os, pathlib, signal, subprocess, time
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    rank, folder = os.environ["HOROVOD_RANK"], os.environ["HVDBIND_JOB_FOLDER"]
    child, stray = (subprocess.Popen(["sleep", "100"], start_new_session=away) for away in (0, 1))
    pathlib.Path(rank).write_text(f"{os.getpid()} {child.pid} {stray.pid} {folder}")
    os.rename(rank, f"{rank}.ids")
    while not (rank == os.environ.get("FAILING") and os.path.exists("0.ids")):
        time.sleep(0.05)
    raise SystemExit(7)
    """


@pytest.mark.parametrize("spelling", ["-np 2", "-np=2", "--num-proc 2", "--num-proc=2 --"])
def test_spellings_and_untouched_arguments(programs, spelling):
    arguments = ["-np", "a b", "$HOME", "--", "--engine"]
    ran = programs.run(["hvdrun", *spelling.split(), sys.executable, "-c", ECHO, *arguments])
    assert sorted(ran.stdout.splitlines()) == [f"[{r}]<stdout>:{r} 2 {arguments}" for r in (0, 1)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-np 0 true", "from 1 up, not '0'"),
        ("-np two true", "from 1 up, not 'two'"),
        ("true", "give the number of ranks"),
        ("-np 2", "and a command"),
        ("-np 2 no-such-program", "'no-such-program' is not on PATH"),
        ("-np 2 train.py", "Try: python train.py"),
        ("-np 2 --engine fast true", "invalid choice"),
    ],
)
def test_bad_command_lines(programs, arguments, message):
    assert message in programs.run([*HVDRUN, *arguments.split()], status=2).stderr


def test_lines_are_whole_and_progress_bars_stay_on_theirs(programs):
    ran = programs.job(
        2,
        """
        import os, sys, time
        rank = os.environ["HOROVOD_RANK"]
        for number in range(300):
            os.write(1, (rank * 999 + "\\n").encode())
        for percent in [0, 50, 100] if rank == "0" else []:
            sys.stderr.write(f"\\r{percent}%")
            time.sleep(0.2)
        """,
    )
    expected = [f"[{rank}]<stdout>:{rank * 999}" for rank in "01" for _ in range(300)]
    assert sorted(ran.stdout.splitlines()) == expected
    assert ran.stderr == "\r[0]<stderr>:0%\r[0]<stderr>:50%\r[0]<stderr>:100%\n"


def test_only_rank_0_reads_the_input(programs):
    process = programs.start([*HVDRUN, "-np", "2", "cat"])
    assert programs.finish(process, stdin=b"typed\n").stdout == "[0]<stdout>:typed\n"


def test_threads_are_divided_unless_the_user_set_them(programs):
    command = [*HVDRUN, "-np", "2", "printenv", "OMP_NUM_THREADS"]
    share = max(1, len(os.sched_getaffinity(0)) // 2)
    assert programs.run(command).stdout.count(f":{share}\n") == 2
    assert programs.run(command, OMP_NUM_THREADS="77").stdout.count(":77\n") == 2


def assert_nothing_is_left(folder):
    notes = [path.read_text().split() for path in folder.glob("*.ids")]
    assert len(notes) == 2
    for *ids, job_folder in notes:
        eventually(lambda: not any(map(is_alive, map(int, ids))), seconds=5)  # noqa: B023
        eventually(lambda: not Path(job_folder).exists(), seconds=5)  # noqa: B023


def test_a_failure_stops_the_other_ranks_and_their_children(programs):
    ran = programs.job(2, LINGER, status=7, FAILING="1")
    assert "rank 1 failed first: it exited with status 7" in ran.stderr
    assert_nothing_is_left(programs.folder)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=str)
def test_a_signal_to_the_launcher_ends_everything(programs, number):
    launcher = programs.start([*HVDRUN, "-np", "2", *programs.script(LINGER)])
    eventually(lambda: len(list(programs.folder.glob("*.ids"))) == 2)
    launcher.send_signal(number)
    programs.finish(launcher, status=-number if number == signal.SIGKILL else 128 + number)
    assert_nothing_is_left(programs.folder)


def test_the_cause_is_named_last_even_if_its_victims_exit_sooner(programs):
    ran = programs.job(
        3,
        """
        import atexit, time, hvdbind.numpy as hvd
        atexit.register(lambda: time.sleep(0.4 * guilty))
        hvd.init()
        if guilty := hvd.rank() == 2:
            raise KeyError("the cause")
        hvd.barrier()
        """,
        status=1,
    )
    assert "rank 2 failed first" in ran.stderr
    # The launcher repeats the cause only if a victim has spoken since.
    verdict = "hvdrun: rank 2 failed first: it exited with status 1.\n"
    assert ran.stderr.removesuffix(verdict).endswith("KeyError: 'the cause'\n")


def test_check_build_gives_a_reason_and_a_fix_for_each_gap(programs):
    (programs.folder / "torch.py").write_text("__version__ = '1.4.0'")
    report = programs.run([*HVDRUN, "--check-build"]).stdout
    rows = [line.split() for line in report.splitlines()]
    assert ["numpy", "yes", "no"] in rows and ["torch", "no", "no"] in rows
    assert "but 1.4.0 is installed. Run: pip install 'torch>=2.1'" in report
