"""What a large object and many ops in flight cost. Each test has new processes to measure."""

import re

import pytest

pytestmark = pytest.mark.engines("shm")


def test_broadcast_object_costs_the_root_about_one_more_copy(job):
    source = """
        import psutil, resource
        hvd.init()
        array = np.full(64 << 20, hvd.rank() + 1, np.uint8)
        hvd.broadcast_(array, 0)  # so that the shared memory is resident already
        objects = [{"weights": array}, array.tobytes()] if hvd.rank() == 0 else [None, None]
        before = psutil.Process().memory_info().rss
        assert hvd.broadcast_object(objects[0])["weights"][-1] == 1
        assert hvd.broadcast_object(objects[1])[-1] == 1
        if hvd.rank() == 0:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            print("copies:", (peak - before) / array.nbytes)
        """
    assert float(re.search(r"copies: (\S+)", job(2, source).stdout)[1]) < 1.4


@pytest.mark.parametrize(
    ("tensors", "sets"),
    [
        ("list(np.full((COUNT, 4), rank))", "[everyone]"),
        ("[np.full(4, rank)] * COUNT", "[everyone]"),
        ("[np.full(4, rank)] * COUNT", "[everyone, alone[rank]]"),
    ],
    ids=["apart", "on one tensor", "on one tensor in two sets"],
)
def test_100_000_ops_in_flight_take_under_1_kib_each(job, tensors, sets):
    source = f"""
        import itertools, psutil
        COUNT, everyone = 100_000, hvd.global_process_set
        alone = [hvd.ProcessSet([0]), hvd.ProcessSet([1])]
        hvd.init(process_sets=alone)
        rank = hvd.rank()
        tensors, sets = {tensors}, itertools.cycle({sets})
        before = psutil.Process().memory_info().rss
        if rank:  # None of rank 0's ops can end until it has submitted them all.
            hvd.recv(0)
        handles = [hvd.allreduce_async_(x, op=hvd.Max, process_set=next(sets)) for x in tensors]
        if not rank:
            hvd.send(np.ones(1), 1)
        print("bytes:", (psutil.Process().memory_info().rss - before) // COUNT)
        for handle in handles:
            hvd.synchronize(handle)
        assert (np.array(tensors) == 1).all()
        """
    each = list(map(int, re.findall(r"bytes: (\S+)", job(2, source).stdout)))
    assert len(each) == 2 and max(each) < 1024, each


def test_a_long_wait_keeps_no_variable_of_the_program(job):
    """The stall inspector looks at the stack of a rank that has waited for a second."""
    source = """
        import gc, weakref
        hvd.init()
        gc.disable()
        def step():
            gradient = np.ones(3)
            time.sleep(1.6 * hvd.rank())
            hvd.barrier()
            return weakref.ref(gradient)
        kept = step()
        time.sleep(0.3)  # in case the inspector is looking just now
        print("freed" if kept() is None else "kept")
        """
    assert job(2, source).stdout.count("freed") == 2
