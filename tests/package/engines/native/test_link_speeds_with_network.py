"""`--report` on real links."""

import re

import pytest

from harness.network import CABLE
from harness.programs import START, launcher


@pytest.mark.parametrize(("engine", "layout"), [("gloo", "1+2+1"), ("mpi", "1+1+1")])
def test_the_host_behind_a_slow_link_is_blamed(programs, network, engine, layout):
    """The link is slow enough to stand out on a busy machine too."""
    source = "hvd.init()\nfor _ in range(3): hvd.allreduce(np.ones(1 << 18))"
    command = [*launcher(engine, layout, network), "--report", *programs.script(START + source)]
    network.run("beta", f"tc qdisc add dev {CABLE} root tbf rate 40mbit burst 64k latency 50ms")
    try:
        report = programs.run(command, UCX_TLS="tcp,self").stderr  # or MPICH finds a short cut
    finally:
        network.run("beta", f"tc qdisc del dev {CABLE} root")
    sending = dict(re.findall(r"(\w+) sends (\d+) MB/s and receives \d+ MB/s", report))
    assert list(sending) == ["alpha", "beta", "host3"] and 1 <= int(sending["beta"]) <= 5
    assert "The link of beta is slow." in report and "straggler" not in report
