"""hvdbind.run"""


def test_each_ranks_result_comes_back(programs):
    (programs.folder / "beside.py").write_text("BASE = 10")
    programs.python(
        """
        import os, beside, hvdbind, numpy as np, hvdbind.numpy as hvd

        def work(factor, *, offset):
            hvd.init()
            if hvd.rank() == 0:
                os.rmdir(os.environ["TMPDIR"])  # the call and its results need no file
            summed = hvd.allreduce(np.array(hvd.rank() + beside.BASE), op=hvd.Sum)
            return hvd.rank(), summed * factor + offset

        os.mkdir(os.environ["TMPDIR"])
        os.chdir("/")
        assert hvdbind.run(work, (2,), {"offset": 1}, num_proc=3) == [(0, 67), (1, 67), (2, 67)]
        """,
        TMPDIR=str(programs.folder / "temporary"),
    )


def test_failures_are_raised_in_the_caller(programs):
    programs.python(
        """
        import os, threading, traceback, pytest, hvdbind, hvdbind.numpy as hvd

        def with_rank_1_doing(misdeed):
            hvd.init()
            if hvd.rank() == 1:
                misdeed()
            hvd.barrier()

        def look_up():
            return {}["absent"]

        def raise_unpicklable():
            raise OSError(threading.Lock())

        with pytest.raises(KeyError, match="absent") as caught:
            hvdbind.run(with_rank_1_doing, [look_up])
        assert "on rank 1" in str(caught.value.__cause__)
        assert "in look_up" in str(caught.value.__cause__)
        with pytest.raises(RuntimeError, match="OSError: <unlocked"):
            hvdbind.run(with_rank_1_doing, [raise_unpicklable])
        with pytest.raises(RuntimeError, match="rank 1 failed first: it was ended by signal 9"):
            hvdbind.run(with_rank_1_doing, [lambda: os.kill(os.getpid(), 9)])
        with pytest.raises(RuntimeError, match="exited before the function returned"):
            hvdbind.run(os._exit, [0])
        with pytest.raises(ValueError, match="num_proc"):
            hvdbind.run(print, num_proc=0)
        """
    )
