"""A job whose tree of relays has three levels. `make stress` sets the layout for a large one."""

import os
import sys

from harness.network import Network, obstacle
from harness.programs import launcher, require

LAYOUT = os.environ.get("STRESS_LAYOUT", "1+1+1+1+1+2")


def test_every_collective(programs, tmp_path_factory):
    require(obstacle())
    slots = list(map(int, LAYOUT.split("+")))
    with Network(tmp_path_factory.mktemp("network"), len(slots)) as hosts:
        program = [sys.executable, "-m", "harness.every_collective"]
        ran = programs.run([*launcher("mpi", LAYOUT, hosts), *program])
    assert ran.stdout.count("right") == sum(slots)
