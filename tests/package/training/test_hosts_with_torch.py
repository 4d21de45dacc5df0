"""The rule of `sync_hosts_every` on the Horovod engine, which NumPy's binding never uses."""

import pytest
import torch


@pytest.mark.horovod
def test_the_horovod_engine_refuses(hvd):
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.1)
    with pytest.raises(ValueError, match="does not run on the Horovod engine"):
        hvd.DistributedOptimizer(optimizer, sync_hosts_every=4)
