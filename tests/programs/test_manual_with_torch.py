"""The manual's first page, run as it is written."""

import re
import shlex

import pytest

from harness.programs import ROOT

pytestmark = [pytest.mark.native, pytest.mark.slow]


def test_getting_started(programs, network):
    page = (ROOT / "docs/getting-started.md").read_text()
    alone, distributed = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    two_ranks, two_hosts = map(shlex.split, re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    two_hosts = [*network.on("alpha"), two_hosts[0], *network.ssh_flags, *two_hosts[1:]]

    def loss(source, command):
        programs.script(source, "train.py")
        output = programs.run(command, GLOO_SOCKET_IFNAME="").stdout
        (found,) = re.findall(r"loss ([\d.]+)", output)
        return float(found)

    expected = loss(alone, ["python", "train.py"])
    for command in (two_ranks, two_hosts):
        assert loss(distributed, command) == pytest.approx(expected, abs=2e-4)
