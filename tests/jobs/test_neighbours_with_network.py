"""Living beside the user's own MPI and torch.distributed calls."""

import pytest

from harness.programs import launcher


@pytest.mark.parametrize("engine", ["mpi", "openmpi"])
def test_communicators_and_the_users_own_messages(programs, engine):
    program = programs.script(
        """
        import numpy as np, hvdbind.numpy as hvd
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        rank, half = world.rank, world.Split(world.rank % 2)
        peers = [0, 2] if rank != 1 else [1]

        def total(**options):
            return hvd.allreduce(np.full(100_000, rank + 1), op=hvd.Sum, **options)[-1]

        own = hvd.ProcessSet(half)
        hvd.init(process_sets=[own])
        assert own.ranks == peers and total(process_set=own) == sum(peers) + len(peers)
        letter = np.zeros(1)
        anything = world.Irecv(letter, MPI.ANY_SOURCE, MPI.ANY_TAG)  # would catch any of ours
        handle = hvd.allreduce_async(np.full(1 << 20, rank + 1), op=hvd.Sum)
        assert world.allreduce(rank) == 3 and hvd.synchronize(handle)[-1] == 6
        world.Send(np.array([rank + 0.5]), (rank + 1) % 3, tag=0)
        anything.Wait()
        assert letter == (rank - 1) % 3 + 0.5
        hvd.shutdown()

        for comm in (half, peers):
            hvd.init(comm)
            assert (hvd.rank(), hvd.size()) == (half.rank, half.size)
            assert total() == half.allreduce(rank + 1)
            hvd.shutdown()
        assert not MPI.Is_finalized()
        """
    )
    programs.run([*launcher(engine, 3), *program])


def test_mpi_needs_no_torch_and_ends_cleanly_after_an_exception_at_a_prompt(programs):
    source = """
        import code, sys, numpy as np, hvdbind.numpy as hvd
        sys.modules["torch"] = None
        hvd.init()
        from mpi4py import MPI
        code.InteractiveConsole().push("1 / 0")
        assert hvd.allreduce(np.full(100_000, hvd.rank() + 1), op=hvd.Sum)[-1] == 3
        """
    ran = programs.run([*launcher("mpi", 2), *programs.script(source)])
    assert "ZeroDivisionError" in ran.stderr and "--mpi" not in ran.stderr


@pytest.mark.parametrize("order", [1, -1], ids=["before init", "after init"])
def test_a_world_of_one_rank_gets_a_warning(programs, order):
    steps = "; ".join(["from mpi4py import MPI", "hvd.init()"][::order])
    source = f"import hvdbind.numpy as hvd; {steps}; assert MPI.COMM_WORLD.size == 1"
    ran = programs.run([*launcher("shm", 2), *programs.script(source)])
    assert ran.stderr.count("start it with `hvdrun --mpi`") == 1


def test_the_advice_for_gloo_spares_another_frameworks_cuda(programs):
    source = "import sys; sys.modules['torch'] = None; import hvdbind.numpy as hvd; hvd.init()"
    said = programs.python(source, status=1, HVDBIND_ENGINE="gloo").stderr
    assert "CPU build of torch" in said and "pip install mpi4py" in said


def test_gloo_leaves_the_default_process_group_alone(programs):
    source = """
        import os, torch, torch.distributed as dist, hvdbind.torch as hvd
        hvd.init()
        assert not dist.is_initialized()
        store = f"file://{os.getcwd()}/store"
        dist.init_process_group("gloo", store, rank=hvd.rank(), world_size=2)
        ours, theirs = (torch.full([1 << 20], scale * (hvd.rank() + 1.0)) for scale in (1, 10))
        handle = hvd.allreduce_async_(ours, op=hvd.Sum)
        dist.all_reduce(theirs)
        assert (hvd.synchronize(handle) == 3).all() and (theirs == 30).all()
        hvd.shutdown()
        dist.all_reduce(theirs)
        assert (theirs == 60).all()
        dist.destroy_process_group()
        """
    programs.run([*launcher("gloo", 2), *programs.script(source)])
