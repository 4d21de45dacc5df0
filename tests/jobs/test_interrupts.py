"""Interrupts that the peers cannot overlook: in join(), and in the middle of a transfer."""

import pytest


def test_an_interrupted_join_fails_on_the_ranks_that_had_joined(job):
    source = """
        from harness.interrupts import interrupted
        hvd.init()
        rank = hvd.rank()
        if rank == 1:
            try:
                hvd.join()
            except hvd.HorovodInternalError as error:
                print("told:", error)
            open("told", "w").close()
        else:  # This op ends only once rank 1 has joined.
            assert hvd.allreduce(np.array(rank + 1), name="without 1", op=hvd.Sum) == 4
        if rank == 0:
            with interrupted():
                hvd.join()
        deadline = time.monotonic() + 30
        while not os.path.exists("told"):
            assert time.monotonic() < deadline, "Rank 1 is still in join()."
            time.sleep(0.01)
        assert hvd.allreduce(np.array(rank + 1), name="with all", op=hvd.Sum) == 6
        hvd.join()
        assert hvd.allreduce(np.array(rank + 1), op=hvd.Sum) == 6
        """
    (told,) = (line for line in job(3, source).stdout.splitlines() if "told:" in line)
    assert "was interrupted" in told and "rank 0" in told


@pytest.mark.engines("shm", "gloo")
def test_a_rank_that_is_interrupted_in_a_stalled_transfer_drops_out(job):
    source = """
        import psutil, signal
        from harness.interrupts import interrupted
        hvd.init()
        large, peer = np.ones(1 << 22), psutil.Process(hvd.allgather_object(os.getpid())[1])
        hvd.allreduce_(large)  # so that the connections stand
        if hvd.rank():
            handle = hvd.allreduce_async_(large, name="large")
            hvd.barrier()
            peer.suspend()
            with pytest.raises(hvd.HorovodInternalError):
                hvd.synchronize(handle)
            open("told", "w").close()
        else:
            hvd.barrier()
            while peer.status() != "stopped":
                time.sleep(0.01)
            try:
                with interrupted(idle_ticks=50):
                    hvd.allreduce_(large, name="large")
                large[:] = 100
            finally:
                peer.resume()
            deadline = time.monotonic() + 30
            while not os.path.exists("told"):
                assert time.monotonic() < deadline, "Rank 1 has got no error."
                time.sleep(0.01)
            assert (large == 100).all()
        with pytest.raises(hvd.HorovodInternalError):
            hvd.allreduce(np.ones(1))
        print("out of the job")
        """
    assert job(2, source).stdout.count("out of the job") == 2
