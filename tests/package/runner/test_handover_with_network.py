"""hvdrun as the parent of mpiexec: the ranks' output, their input and signals."""

import os
import pty
import re
import signal
import subprocess
import sys

import pytest

from harness.programs import TIME_LIMIT, environment, eventually, is_alive, kill_tree, launcher

on_each_mpi = pytest.mark.parametrize("mpi", ["mpi", "openmpi"])


@on_each_mpi
def test_ranks_that_print_at_once_give_whole_lines_and_lose_none(programs, mpi):
    source = """
        import os, sys
        rank = os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"]
        print("\\n".join(map(str, range(5000))))
        for _ in range(200):
            print("from", rank, rank * 5000, "[1,")
        print("unfinished", end="", file=sys.stderr)
        """
    flags = ["--output-filename", "logs", "-prefix-timestamp"]
    ran = programs.run([*launcher(mpi, 2), *flags, *programs.script(source)])
    for rank in "01":
        expected = [*map(str, range(5000)), *[f"from {rank} {rank * 5000} [1,"] * 200]
        assert (programs.folder / f"logs/rank.{rank}/stdout").read_text().splitlines() == expected
        # A line whose end keeps the launcher waiting is shown in parts.
        shown = re.findall(rf"^[\w: ]{{24}}\[{rank}\]<stdout>:(.*)$", ran.stdout, re.MULTILINE)
        assert "".join(shown) == "".join(expected) and len(shown) < len(expected) + 10
        assert f"[{rank}]<stderr>:unfinished\n" in ran.stderr


@on_each_mpi
def test_typing_reaches_rank_0_and_its_status_comes_back(programs, mpi):
    keyboard, terminal = pty.openpty()
    command = [*launcher(mpi, 1), "sh", "-c", "read status; exit $status"]
    job = subprocess.Popen(command, stdin=terminal, env=environment())
    try:
        os.write(keyboard, b"7\n")
        assert job.wait(TIME_LIMIT) == 7
    finally:
        kill_tree(job)
        os.close(keyboard)
        os.close(terminal)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=str)
def test_a_signal_ends_the_ranks(programs, number):
    rank = "trap 'echo saved; exit' INT; touch $$.pid; while :; do sleep 0.05; done"
    job = programs.start([*launcher("mpi", 2), "sh", "-c", rank])
    ranks = programs.pids(2)
    job.send_signal(number)
    ran = programs.finish(job, None)
    assert ran.stdout.count("<stdout>:saved") == 2 * (number == signal.SIGINT)
    eventually(lambda: not any(map(is_alive, ranks)), seconds=5)


def test_horovod_run_with_use_mpi_gives_the_function_a_world(programs):
    source = """
        import horovod

        def work():
            from mpi4py import MPI
            return MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank + 1)

        assert horovod.run(work, num_proc=2, use_mpi=True) == [3, 3]
        """
    programs.run([sys.executable, "-m", "hvdbind", "--as-horovod", programs.script(source)[1]])
