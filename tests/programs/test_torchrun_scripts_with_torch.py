"""A script for torchrun, as it is. `make clients` has more of them, beside torchrun itself."""

import pytest
from torch.testing import assert_close

from harness.programs import HVDRUN
from harness.torchrun import of_one_process, train


@pytest.mark.engines("shm")
@pytest.mark.parametrize(
    ("flags", "asked", "backend"), [([], "gloo", "gloo"), (["--as-torch"], "nccl", "hvdbind")]
)
def test_ddp(programs, flags, asked, backend):
    outcome = train(programs, [*HVDRUN, "-np", "2", *flags], "ddp", asked)
    assert outcome.backend == backend
    assert_close(outcome.weights, [of_one_process([0, 1])] * 2)
