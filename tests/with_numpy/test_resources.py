"""Memory, idle time and ports."""

import gc
import time

import numpy as np
import psutil
import pytest

pytestmark = pytest.mark.engines("shm")


def test_an_idle_rank_sleeps_and_has_no_network_socket(hvd):
    hvd.barrier()
    before = time.process_time()
    time.sleep(1)
    assert time.process_time() - before < 0.01
    assert not psutil.Process().net_connections("inet")


def test_memory_is_flat_over_many_ops(hvd):
    if hvd.size() != 2:
        pytest.skip("one size is enough")

    def resident_after(rounds):
        for number in range(rounds):
            hvd.allreduce_(array)
            hvd.synchronize(hvd.allgather_async(array, name=f"new {number}"))
        gc.collect()
        return psutil.Process().memory_info().rss

    array = np.ones(4)
    settled = resident_after(5_000)
    assert resident_after(50_000) - settled < 1 << 20


def test_eight_ranks_share_under_32_mib_that_only_their_user_can_open(programs):
    programs.job(
        8,
        """
        import os, glob, numpy as np, hvdbind.numpy as hvd
        hvd.init()
        assert (hvd.allreduce(np.full(5 << 20, hvd.rank() + 1.0), op=hvd.Sum) == 36).all()
        links = [fd for fd in glob.glob("/proc/self/fd/*") if "/dev/shm" in os.path.realpath(fd)]
        (file,) = map(os.stat, links)
        assert file.st_size <= 32 << 20 and file.st_mode & 0o077 == 0 and file.st_nlink == 0
        """,
    )
