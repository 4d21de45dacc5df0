"""DataLoader workers that import the script, and with it `init()`."""

import pytest


@pytest.mark.slow
@pytest.mark.native
def test_a_job_of_some_launched_ranks_with_unequal_numbers_of_workers(programs):
    source = """
        import multiprocessing, sys, hvdbind
        if hvdbind.topology().rank == 1:
            sys.exit()
        import torch, hvdbind.torch as hvd
        made_early = hvd.data.shard(range(100, 109))
        hvd.init(comm=[0, 2])

        class Rows(torch.utils.data.IterableDataset):
            def __iter__(self):
                yield from hvd.data.shard(iter(range(9)))
                if hvd.data.worker_index() < hvd.size():
                    yield 9 + hvd.rank()

        def read(rows):
            return sorted(sum(hvd.allgather_object(list(rows)), []))

        if __name__ == "__main__":
            forked = torch.utils.data.DataLoader(made_early, None, num_workers=1)
            assert read(forked) == read(made_early[:]) == read(made_early) == [*range(100, 109)]
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(["torch"])
            options = {"num_workers": hvd.rank() + 1, "multiprocessing_context": context}
            assert read(torch.utils.data.DataLoader(Rows(), None, **options)) == [*range(11)]
        """
    programs.job(3, source)
