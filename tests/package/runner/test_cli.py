"""The launcher, as its users meet it."""

import os
import signal
import sys
from textwrap import dedent

import psutil
import pytest

from harness.programs import HVDRUN, eventually, is_alive, launcher
from hvdbind.bootstrap.host import usable_cores

ECHO = "import os, sys; print(os.environ['HOROVOD_RANK'], os.environ['HOROVOD_SIZE'], sys.argv[1:])"
# Notes its own id and its children's, then outstays the test.
LINGER = """
    trap '' TERM
    sleep 100 & child=$!
    setsid sleep 100 &
    echo $$ $child $! > $HOROVOD_RANK
    mv $HOROVOD_RANK $HOROVOD_RANK.ids
    until [ $HOROVOD_RANK = "$FAILING" -a -e 0.ids ]; do sleep 0.05; done
    exit 7
    """
LINGERING_JOB = [*HVDRUN, "-np", "2", "--grace-period", "0.1", "sh", "-c", LINGER]


@pytest.mark.parametrize(
    "spelling", ["-np 2", "-np=2 -p22", "--num-p 2 --slots 2 --re 1", "-n=2 --"]
)
def test_spellings_and_untouched_arguments(programs, spelling):
    arguments = ["-np", "a b", "$HOME", "--", "--engine", "--log", "TAG=x"]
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
        ("-np 2 --m 3 true", "--m could mean --mpi, "),
        ("-np 2 TAG=x", "and a command"),
    ],
)
def test_bad_command_lines(programs, arguments, message):
    assert message in programs.run([*HVDRUN, *arguments.split()], status=2).stderr


def test_variables_before_the_command_reach_the_ranks_as_text(programs):
    (programs.folder / "show").write_text('#!/bin/sh\necho "$TAG $OMP_NUM_THREADS"')
    (programs.folder / "show").chmod(0o700)
    variables = ["TAG=$(id) a=b", "OMP_NUM_THREADS=77", f"PATH={programs.folder}"]
    ran = programs.run([*HVDRUN, "-np", "2", *variables, "show"])
    assert sorted(ran.stdout.splitlines()) == [f"[{r}]<stdout>:$(id) a=b 77" for r in (0, 1)]


def test_only_rank_0_reads_the_input(programs):
    process = programs.start([*HVDRUN, "-np", "2", "cat"])
    assert programs.finish(process, stdin=b"typed\n").stdout == "[0]<stdout>:typed\n"


def test_threads_are_divided_unless_the_user_set_them(programs):
    command = [*HVDRUN, "-np", "2", "printenv", "OMP_NUM_THREADS"]
    share = max(1, usable_cores() // 2)
    assert programs.run(command).stdout.count(f":{share}\n") == 2
    assert programs.run(command, OMP_NUM_THREADS="77").stdout.count(":77\n") == 2


def assert_nothing_is_left(folder):
    ids = [int(word) for path in folder.glob("*.ids") for word in path.read_text().split()]
    assert len(ids) == 6
    eventually(lambda: not any(map(is_alive, ids)), seconds=5)


def test_a_failure_stops_the_other_ranks_and_their_children(programs):
    ran = programs.run(LINGERING_JOB, status=7, FAILING="1")
    assert "rank 1 failed first: it exited with status 7" in ran.stderr
    assert_nothing_is_left(programs.folder)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=str)
def test_a_signal_to_the_launcher_ends_everything(programs, number):
    job = programs.start(LINGERING_JOB)
    eventually(lambda: len(list(programs.folder.glob("*.ids"))) == 2)
    job.send_signal(number)
    programs.finish(job, status=-number if number == signal.SIGKILL else 128 + number)
    assert_nothing_is_left(programs.folder)


# `timeout` puts the program into a process group of its own.
UNDER_TIMEOUT = ["sh", "-c", 'touch $$.pid; timeout 100 "$@"; sleep 100', "sh"]
COUNTING = """
    import os, pathlib, time, numpy as np, hvdbind.numpy as hvd
    hvd.init()
    pathlib.Path(f"{os.getpid()}.pid").touch()
    while not hvd.allreduce(np.array(int(os.path.exists("enough"))), op=hvd.Max):
        assert (hvd.allreduce(np.full(99_999, hvd.rank() + 1), op=hvd.Sum) == 3).all()
        time.sleep(0.01)
    """


def test_the_ranks_end_with_an_agent_that_is_killed(programs):
    job = programs.start([*HVDRUN, "-np", "2", *UNDER_TIMEOUT, *programs.script(COUNTING)])
    programs.pids(4)
    (agent,) = psutil.Process(job.pid).children()
    everyone = [process.pid for process in agent.children(recursive=True)]
    agent.kill()
    assert "lost the connection to localhost" in programs.finish(job, None).stderr
    eventually(lambda: not any(map(is_alive, everyone)), seconds=5)


def test_a_rank_takes_fewer_than_four_descriptors(programs):
    """So 256 ranks start under the usual limit of 1024."""
    script = "touch $$.pid; exec sleep 100"
    job = programs.start(["prlimit", "--nofile=192", *HVDRUN, "-np", "48", "sh", "-c", script])
    eventually(lambda: len(list(programs.folder.glob("*.pid"))) == 48 or job.poll() is not None)
    job.terminate()
    assert "Too many open files" not in programs.finish(job, 143).stderr


def test_ctrl_z_stops_the_ranks_and_fg_continues_them(programs):
    as_a_shell_does = "import os, sys; os.setpgid(0, 0); os.execvp(sys.argv[1], sys.argv[1:])"
    command = [*launcher(programs.engine, 2), *programs.script(COUNTING)]
    job = programs.start([sys.executable, "-c", as_a_shell_does, *command])
    everyone = list(map(psutil.Process, [job.pid, *programs.pids(2)]))
    for _ in range(2):
        os.killpg(job.pid, signal.SIGTSTP)
        eventually(lambda: all(p.status() == psutil.STATUS_STOPPED for p in everyone))
        os.killpg(job.pid, signal.SIGCONT)
        eventually(lambda: all(p.status() != psutil.STATUS_STOPPED for p in everyone))
    (programs.folder / "enough").touch()
    programs.finish(job)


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
    before, _, verdict = ran.stderr.rpartition(
        "hvdrun: rank 2 failed first: it exited with status 1."
    )
    assert (ran.stderr if "It said" in verdict else before).endswith("KeyError: 'the cause'\n")


def test_without_the_core_the_launcher_loads_and_a_binding_gives_the_remedy(programs):
    source = """
        import sys
        sys.modules["hvdbind._native"] = None
        import hvdbind.runner.cli
        print("the launcher loads")
        import hvdbind.numpy
        """
    ran = programs.python(dedent(source), status=1)
    assert "the launcher loads" in ran.stdout
    assert "compiled core does not load" in ran.stderr and "Reinstall hvdbind" in ran.stderr


def test_check_build_gives_a_reason_and_a_fix_for_each_gap(programs):
    (programs.folder / "torch.py").write_text("__version__ = '1.4.0'")
    for slow_to_import in ("tensorflow", "mxnet"):
        (programs.folder / f"{slow_to_import}.py").write_text("raise ImportError")
    report = programs.run([*HVDRUN, "--check-build"]).stdout
    rows = [line.split() for line in report.splitlines()]
    assert ["numpy", "yes", "no"] in rows and ["torch", "no", "no"] in rows
    assert "but 1.4.0 is installed" in report and "pip install" in report
    assert "The lightest way to span hosts is `pip install mpi4py mpich`" in report
    assert "No engine can serve" not in report and "HOROVOD_WITH" not in report
