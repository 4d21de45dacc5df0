"""The hook of --as-torch brings the backend, whichever import brings torch."""

import sys

import pytest

from harness.programs import HVDRUN

pytestmark = [pytest.mark.preloaded(None), pytest.mark.engines("shm")]

CHECK = """
import sys
assert "hvdbind.torch.distributed" in sys.modules
import torch.distributed as dist
assert type(sys.modules["torch"].__loader__).__name__ == "SourceFileLoader"
dist.init_process_group("hvdbind")
print("size", dist.get_world_size())
"""


@pytest.mark.parametrize(
    "first",
    [
        "from torch.nn import Linear",
        "import horovod.torch",
        "import hvdbind.torch.distributed",
    ],
)
def test_in_a_module_under_a_shell(programs, first):
    programs.script(first + CHECK)
    wrapper = ["sh", "-c", 'PYTHONPATH=.:$PYTHONPATH "$0" -m program', sys.executable]
    ran = programs.run([*HVDRUN, "-np", "1", "--as-torch", "--as-horovod", *wrapper])
    assert "size 1" in ran.stdout and "no effect" not in ran.stderr
