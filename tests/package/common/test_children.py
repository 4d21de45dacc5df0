"""Processes that a rank starts know its rank, and leave its job alone."""

from harness.programs import HVDRUN

# As in many scripts, init() follows the imports, and so runs again in each worker.
FAMILY = """
    import multiprocessing, os, subprocess, sys, time, numpy as np, hvdbind.numpy as hvd

    def describe():
        try:
            hvd.barrier()
        except hvd.HorovodInternalError as error:
            assert "forked or spawned" in str(error)
            place = hvd.rank(), hvd.size(), hvd.local_rank(), hvd.cross_size()
            return *place, hvd.engine_name(), first.included(), first.size()

    def check(expected):
        assert describe() == expected, describe()

    def start(method):
        expected = rank, 2, rank, 1, "shm", rank == 0, 1
        worker = multiprocessing.get_context(method).Process(target=check, args=[expected])
        worker.start()
        return worker

    rank, first = int(os.environ["HOROVOD_RANK"]), hvd.ProcessSet([0])
    if __name__ == "__main__" and "again" not in sys.argv:
        workers = [start("forkserver") for _ in range(rank)]  # before its own init()
    hvd.init(process_sets=[first])
    if "again" in sys.argv:
        assert describe()[:2] == (rank, 2)
    elif __name__ == "__main__":
        workers += [start("spawn" if rank else "forkserver")]
        for worker in workers:
            worker.join()
            assert worker.exitcode == 0
        if (child := os.fork()) == 0:
            assert describe()[0] == rank
            hvd.shutdown()
            hvd.init(process_sets=[first])
            assert describe()[0] == rank
            sys.exit()  # with exit handlers
        assert os.waitpid(child, 0)[1] == 0
        assert rank or subprocess.call([sys.executable, *sys.argv, "again"]) == 0
        assert hvd.allreduce(np.full(100_000, rank + 1), op=hvd.Sum)[-1] == 3
    """


def test_children_of_every_kind(programs):
    programs.run([*HVDRUN, "-np", "2", *programs.script(FAMILY)])


def test_a_child_may_stand_in_for_its_parent_and_start_a_job_of_its_own(programs):
    source = """
        import multiprocessing, numpy as np, hvdbind, hvdbind.numpy as hvd

        def train():
            def total():
                hvd.init()
                return int(hvd.allreduce(np.array(hvd.rank() + 1), op=hvd.Sum))

            assert total() == 3
            assert hvd.rank() or hvdbind.run(total, num_proc=2) == [3, 3]

        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=train)
            child.start()
            child.join()
            assert child.exitcode == 0
        """
    programs.job(2, source)


def test_an_elastic_workers_child_takes_no_place(programs):
    source = """
        import multiprocessing, numpy as np, hvdbind.numpy as hvd
        hvd.init()

        def place():
            return hvd.rank(), hvd.size()

        if __name__ == "__main__":
            with multiprocessing.get_context("forkserver").Pool(1) as pool:
                assert pool.apply(place) == place()
            assert hvd.allreduce(np.array(hvd.rank() + 1), op=hvd.Sum) == 3
        """
    flags = ["-np", "2", "--min-np", "2", "-H", "localhost:2"]
    programs.run([*HVDRUN, *flags, *programs.script(source)])
