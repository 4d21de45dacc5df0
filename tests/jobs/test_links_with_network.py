"""Hurting the connections between hosts."""

import psutil
import pytest

from harness.programs import START, eventually, is_alive, launcher

BUSY = """
hvd.init()
open(f"{os.getpid()}.pid", "w").close()
try:
    while True:
        assert hvd.allreduce(np.full(1 << 19, hvd.rank() + 1), op=hvd.Sum)[-1] == 3
except hvd.HorovodInternalError as error:
    open(f"{hvd.rank()}.error", "w").write(str(error))
    raise
"""


def start(programs, network, engine, *flags):
    job = programs.start(
        [*launcher(engine, "1+1", network), *flags, *programs.script(START + BUSY)]
    )
    return job, programs.pids(2)


@pytest.mark.parametrize("engine", ["gloo", "mpi"])
def test_a_cut_link_is_an_error_on_both_sides(programs, network, engine):
    job, ranks = start(programs, network, engine, "--gloo-timeout-seconds=2")
    near, far = (programs.folder / f"{rank}.error" for rank in range(2))
    with network.cut():
        eventually(lambda: far.exists() and far.read_text(), seconds=8)
        eventually(lambda: near.exists() or job.poll(), seconds=3)
    assert "HOROVOD_GLOO_TIMEOUT_SECONDS" in far.read_text()
    said = programs.finish(job, status=None).stderr  # by rank 0 or hvdrun, whichever saw it first
    assert "rank 1" in said + (near.read_text() if near.exists() else "")
    eventually(lambda: not any(map(is_alive, ranks)), seconds=10)


def test_a_dropped_ssh_connection_leaves_nothing_behind(programs, network):
    job, ranks = start(programs, network, "gloo")
    (ssh,) = (child for child in psutil.Process(job.pid).children() if child.name() == "ssh")
    ssh.kill()
    eventually(lambda: not any(map(is_alive, ranks)), seconds=5)
    assert "lost the connection to beta" in programs.finish(job, status=None).stderr
