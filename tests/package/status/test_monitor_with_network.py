"""`hvdrun --status` and the reports, across hosts and under other launchers."""

import os
import signal
import sys

import psutil
import pytest

from harness.programs import HVDRUN, SCRIPTS, START, eventually, is_alive, launcher
from harness.status import STUCK, await_stuck, last_message, says, states, status_once


def monitors_of(pids):
    children = (child for pid in pids for child in psutil.Process(pid).children())
    return [child for child in children if "hvdbind.status.monitor" in child.cmdline()]


@pytest.mark.parametrize("engine", ["gloo", "mpi"])
def test_a_host_answers_for_a_rank_that_cannot_until_it_is_cut_off(programs, network, engine):
    command = [*launcher(engine, "2+1", network), *programs.script(STUCK)]
    job = programs.start(command, HOW="gil")
    pids, alpha = await_stuck(programs, 3), network.on("alpha")
    there = f"on host beta, pid {pids[2]}"
    status_once(programs, pids[0], says("for rank 2, which is in `load_batch`", there), alpha)
    asked_there = status_once(programs, pids[2], says("ranks 0-1 have"), network.on("beta"))
    assert [rank["host"] for rank in asked_there["ranks"]] == ["alpha", "alpha", "beta"]
    monitors = monitors_of(pids)
    assert len(monitors) == 2
    assert all(c.status != "LISTEN" for each in monitors for c in each.net_connections("inet"))

    os.kill(pids[2], signal.SIGSTOP)
    status_once(programs, pids[0], says(f"for rank 2, which is stopped {there}"), alpha)
    os.kill(pids[2], signal.SIGCONT)
    with network.cut():
        cut_off = programs.run([*alpha, *HVDRUN, "--status", str(pids[0])]).stdout
    assert f"is unreachable {there}" in cut_off
    (programs.folder / "go").touch()
    programs.finish(job)
    eventually(lambda: not any(is_alive(each.pid) for each in monitors))


def test_a_launcher_with_no_rank_on_its_host_answers_while_the_job_forms(programs, network):
    source = """
while os.environ["HOROVOD_RANK"] == "2" and not os.path.exists("go"):
    time.sleep(0.02)
open(f"{os.getpid()}.pid", "w").close()
hvd.init()
while not os.path.exists("fail"):
    time.sleep(0.02)
hvd.allreduce(np.ones(hvd.rank() // 2 + 1), name="x")
"""
    command = launcher("gloo", "1+1+1", network)
    command[command.index("-H") + 1] = "beta:1,host3:1,host4:1"
    job = programs.start([*command, *programs.script(START + source)])
    programs.pids(2)
    wanted = (
        "ranks 0-1 have waited",
        "in init() for rank 2, which has not called init() on host host4",
    )
    answer = status_once(programs, job.pid, says(*wanted), network.on("alpha"))
    assert states(answer) == ["starting", "starting", "absent"]
    (programs.folder / "go").touch()
    status_once(
        programs, job.pid, lambda now: states(now) == ["computing"] * 3, network.on("alpha")
    )
    (programs.folder / "fail").touch()
    assert (
        "The first op on which the ranks disagree: ranks 0-1 called allreduce 'x' of float64[1]; "
        "rank 2 called allreduce 'x' of float64[2]."
    ) in last_message(programs.finish(job, status=1))


@pytest.mark.parametrize(
    "command",
    [
        [f"{SCRIPTS}/mpiexec", "-n", "3"],
        [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node", "3"],
    ],
    ids=["mpiexec", "torchrun"],
)
def test_other_launchers(programs, network, command):
    source = STUCK + "hvd.allreduce(np.ones(hvd.rank() // 2 + 1), name='x')"
    alpha = network.on("alpha")
    job = programs.start([*alpha, *command, *programs.script(source)], HOW="python")
    pids = await_stuck(programs, 3)
    status_once(programs, pids[1], says("ranks 0-1 have waited", f"pid {pids[2]}"), alpha)
    (programs.folder / "go").touch()
    said = programs.finish(job, status=None).stderr
    assert said.count("hvdbind: The first op on which the ranks disagree: ranks 0-1 called") == 1
