"""An op with a root moves no more between hosts than it needs."""

import numpy as np
import psutil
import pytest

from harness.inputs import total
from harness.network import CABLE

# MPICH sees that these hosts are one machine, and sends nothing over their cables.
pytestmark = [pytest.mark.engines("gloo"), pytest.mark.frameworks("numpy", "torch")]
LENGTH = 1 << 17


def bytes_sent_by_all_hosts(hvd):
    hvd.barrier()
    own = psutil.net_io_counters(pernic=True)[CABLE].bytes_sent
    return sum(hvd.allgather_object(own if hvd.local_rank() == 0 else 0))


@pytest.mark.parametrize("kind", ["reduce", "gather", "scatter"])
def test_only_the_needed_bytes_cross_the_links(hvd, fw, slots, kind):
    rank, size, hosts = hvd.rank(), hvd.size(), len(slots)
    if hosts == 1:
        pytest.skip("there is no link")
    own, whole = np.full(LENGTH, rank + 1.0), np.repeat(np.arange(size) + 1.0, LENGTH)
    given, expected = {
        "reduce": (own, np.full(LENGTH, total(hvd) / size)),
        "gather": (own, whole),
        "scatter": (whole, own),
    }[kind]
    before = bytes_sent_by_all_hosts(hvd)
    result = getattr(hvd, kind)(fw.tensor(given), 0)
    tensors_sent = (bytes_sent_by_all_hosts(hvd) - before) / own.nbytes
    if rank == 0 or kind == "scatter":
        fw.check(result, expected, 1e-12)
    least = hosts - 1 if kind == "reduce" else size - slots[0]
    # A ring leaves a part of the sum on each host, and those parts then go to the root.
    most = least * (1 + 1 / hosts) if kind == "reduce" else least
    assert least <= tensors_sent < most * 1.15, f"{tensors_sent:.2f} tensors, for {least}"
