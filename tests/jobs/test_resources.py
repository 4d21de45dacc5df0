"""Memory, idle time and ports."""

import gc
import os
import sys
import time

import numpy as np
import psutil
import pytest

from hvdbind import _native
from hvdbind.bootstrap import shm

pytestmark = pytest.mark.engines("shm")


def test_an_idle_rank_sleeps_and_has_no_network_socket(hvd):
    hvd.barrier()
    before = time.process_time()
    time.sleep(0.4)
    assert time.process_time() - before < 0.004
    assert not psutil.Process().net_connections("inet")


def test_memory_is_flat_over_many_ops(hvd):
    if hvd.size() != 2:
        pytest.skip("one size is enough")

    def usage_after(rounds):
        for number in range(rounds):
            hvd.allreduce_(array)
            hvd.synchronize(hvd.allgather_async(array, name=f"new {number}"))
        gc.collect()
        return np.array([sys.getallocatedblocks(), psutil.Process().memory_info().rss])

    array = np.ones(4)
    settled = usage_after(1_000)
    blocks, resident = usage_after(5_000) - settled
    assert blocks < 1000 and resident < 1 << 20, (blocks, resident)  # blocks show a small leak


@pytest.mark.parametrize(
    ("quota", "size", "expected"),
    [
        (8, 4, (False, 200e-6)),
        (8, 9, (True, 200e-6)),
        (2, 2, (False, 200e-6)),
        (2, 4, (True, 20e-6)),
    ],
)
def test_spinning_follows_a_cpu_quota(monkeypatch, quota, size, expected):
    """On 8 cores. The result is whether a wait yields, and for how long it spins."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8))
    monkeypatch.setattr(shm, "usable_cores", lambda: quota)
    monkeypatch.setattr(_native, "Arena", lambda *arguments: arguments[3:])
    with open(os.devnull) as file:
        assert shm.open_arena(file.fileno(), 0, size) == expected


def test_memory_is_bounded_when_every_op_has_a_new_shape(hvd):
    if hvd.size() != 2:
        pytest.skip("one size is enough")

    def most_blocks(lengths):
        counts = []
        for length in lengths:
            assert hvd.allreduce(np.ones((length, 0)), name=f"new {length}").shape == (length, 0)
            counts += [sys.getallocatedblocks()] * (length % 64 == 0)
        return max(counts)

    assert most_blocks(range(3_000)) * 1.05 > most_blocks(range(3_000, 9_000))


def test_a_process_set_goes_on_while_a_rank_outside_it_holds_the_gil(job):
    """Its messages fill the log several times over, and the other rank still reads them all."""
    source = """
        import ctypes
        pair = hvd.ProcessSet([0, 1])
        hvd.init(process_sets=[pair])
        if hvd.rank() == 2:
            ctypes.PyDLL(None).system(b"touch busy; while [ ! -e done ]; do sleep 0.05; done")
        else:
            while not os.path.exists("busy"):
                time.sleep(0.01)
            for turn in range(3_000):
                own, name = np.full(1_000, turn * hvd.rank()), f"{turn:500}"
                assert hvd.allreduce(own, name=name, op=hvd.Sum, process_set=pair)[-1] == turn
            open("done", "w").close()
        assert hvd.allreduce(np.full(100_000, hvd.rank() + 1), op=hvd.Sum)[-1] == 6
        """
    job(3, source)


def test_a_job_of_any_size_fits_dockers_shared_memory():
    assert max(map(_native.arena_bytes, range(1, 513))) < 34 << 20


def test_eight_ranks_share_under_32_mib_that_only_their_user_can_open(programs):
    programs.job(
        8,
        """
        import os, glob, numpy as np, hvdbind.numpy as hvd
        hvd.init()
        assert (hvd.allreduce_(np.full(33 << 17, hvd.rank() + 1.0), op=hvd.Sum) == 36).all()
        links = [fd for fd in glob.glob("/proc/self/fd/*") if "/dev/shm" in os.path.realpath(fd)]
        (file,) = map(os.stat, links)
        assert file.st_size <= 32 << 20 and file.st_mode & 0o077 == 0 and file.st_nlink == 0
        """,
    )
