"""Waits that are no stall: a suspended job, a stopped rank outside a set, and a slow message."""

import time

import psutil
import pytest

from harness.programs import START, launcher


def test_a_job_may_be_suspended_for_longer_than_the_shutdown_limit(programs):
    source = """
hvd.init()
def submit(): return hvd.allreduce_async(np.array(hvd.rank() + 1), name="x", op=hvd.Sum)
early = submit() if hvd.rank() == 0 else None
hvd.barrier()
open(f"{os.getpid()}.pid", "w").close()
while hvd.rank() and not os.path.exists("resumed"):
    time.sleep(0.01)
assert hvd.synchronize(submit() if hvd.rank() else early) == 3
"""
    limits = {f"HOROVOD_STALL_{limit}_TIME_SECONDS": "5" for limit in ("CHECK", "SHUTDOWN")}
    command = [*launcher(programs.engine, 2), *programs.script(START + source)]
    started = programs.start(command, **limits)
    heads = list(map(psutil.Process, [started.pid, *programs.pids(2)]))
    family = {member for head in heads for member in [head, *head.children(recursive=True)]}
    time.sleep(1.3)  # for the engine to notice the wait
    try:
        for member in family:
            member.suspend()
        time.sleep(5.5)
    finally:
        for member in family:
            member.resume()
    time.sleep(0.6)  # for the engine to look at its clock
    (programs.folder / "resumed").touch()
    assert "stalled" not in programs.finish(started).stderr


@pytest.mark.engines("shm", "gloo")
def test_a_set_goes_on_while_a_rank_outside_it_is_stopped(job):
    """Each time, the set's requests would fill the log several times over."""
    source = """
        import psutil
        pairs = {2: hvd.ProcessSet([0, 1]), 0: hvd.ProcessSet([1, 2])}
        hvd.init(process_sets=list(pairs.values()))
        rank, pids = hvd.rank(), hvd.allgather_object(os.getpid())
        def submit(): return hvd.allreduce_async(np.full(100_000, rank + 1), name="all", op=hvd.Sum)

        for outsider, early in [(2, []), (0, [1, 2]), (2, [2]), (0, [0, 1])]:
            pair, stopped = pairs[outsider], psutil.Process(pids[outsider])
            handle = submit() if rank in early else None
            hvd.barrier()
            if rank == outsider and rank not in early:
                stopped.suspend()
            elif rank == 1 and outsider in early:
                time.sleep(0.05)  # until it waits in the op
                stopped.suspend()
            if rank != outsider:
                while stopped.status() != "stopped":
                    time.sleep(0.01)
                for turn in range(1_500):
                    own, name = np.full(1_000 if turn % 100 else 100_000, turn), f"{turn:500}"
                    total = hvd.allreduce(own * rank, name=name, op=hvd.Sum, process_set=pair)
                    assert total[-1] == turn * sum(pair.ranks)
                if rank == 1:
                    stopped.resume()
            assert (hvd.synchronize(handle if rank in early else submit()) == 6).all()
        print("went on")
        """
    assert job(3, source).stdout.count("went on") == 3


@pytest.mark.engines("shm", "gloo")
def test_a_wait_ends_before_a_later_transfer_that_needs_a_stopped_rank(job):
    """Rank 0 reads both responses at once, since it is stopped itself while rank 1 submits."""
    source = """
        import psutil
        pair = hvd.ProcessSet([0, 1])
        hvd.init(process_sets=[pair])
        rank, ranks = hvd.rank(), list(map(psutil.Process, hvd.allgather_object(os.getpid())))
        def submit(): return hvd.allreduce_async(np.full(100_000, rank + 1), name="all", op=hvd.Sum)

        large = submit() if rank != 1 else None
        hvd.barrier()
        if rank == 0:
            assert hvd.allreduce(np.array(1), op=hvd.Sum, process_set=pair) == 3
            ranks[2].resume()
        elif rank == 1:
            time.sleep(0.3)
            ranks[0].suspend(), ranks[2].suspend()
            small, large = hvd.allreduce_async(np.array(2), op=hvd.Sum, process_set=pair), submit()
            time.sleep(0.3)
            ranks[0].resume()
            assert hvd.synchronize(small) == 3
        assert (hvd.synchronize(large) == 6).all()
        print("went on")
        """
    assert job(3, source).stdout.count("went on") == 3


def test_a_sender_may_wait_for_the_reply_to_a_large_strided_message(job):
    source = """
        from harness.clock import hurrying
        hvd.init()
        large = np.resize(np.arange(251, dtype=np.uint8), (8192, 8192)).T  # slow to pack
        with hurrying():
            if hvd.rank():
                time.sleep(0.7)  # past the limit, after which a deadlock is looked for
                hvd.send(hvd.recv(0)[-1], 0)
            else:
                sending = hvd.send_async(large, 1)
                assert (hvd.recv(1) == large[-1]).all()
                hvd.synchronize(sending)
        """
    assert "Deadlock" not in job(2, source).stderr
