"""Durable state on hosts that each have a /run of their own, and under mpiexec."""

import pytest

from harness.durable import PROGRAM, undisturbed
from harness.programs import SCRIPTS, launcher


@pytest.mark.parametrize("local", [False, True])
def test_the_ranks_take_the_newest_state_that_any_host_has(programs, network, local):
    def run(hosts, status, **variables):
        start = launcher("gloo", "1+1", network)
        start[start.index("-H") + 1] = hosts
        command = [*start, "--state-dir", f"/run/{programs.folder.name}", *programs.script(PROGRAM)]
        return programs.run(command, status, **variables, **({"LOCAL": ""} if local else {}))

    run("alpha:1,beta:1", 143, TERM_AT="3")
    if local:  # each part is then on the other's host
        resumed = run("beta:1,alpha:1", 0).stdout
        assert resumed.count("from step 3\n") == 2
        assert all(f"[{r}]<stdout>:{undisturbed()}own {r} of 13" in resumed for r in range(2))
        return
    assert "from step 3\n" in run("host3:1,beta:1", 143, TERM_AT="7").stdout
    resumed = run("alpha:1,host3:1", 0).stdout
    assert resumed.count("from step 7\n") == resumed.count(undisturbed()) == 2


def test_under_mpiexec(programs):
    def command(size):
        return [f"{SCRIPTS}/mpiexec", "-n", str(size), *programs.script(PROGRAM)]

    job = programs.start(command(3), HVDBIND_STATE_DIR="state", STEPS="100000", PAUSE="0.01")
    programs.pids(3)
    job.terminate()
    step = int(job.communicate()[1].partition(b"SIGTERM: commit ")[2].split()[0])
    resumed = programs.run(command(2), HVDBIND_STATE_DIR="state", STEPS=str(step + 2)).stdout
    assert resumed.replace("\n", " ").count(f"step {step}") >= 1
    assert undisturbed(step + 2).split()[1] in resumed
