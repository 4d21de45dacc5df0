"""How a group finds its job, and how a program that names another backend gets ours."""

import pytest

from harness.torchrun import TORCHRUN

pytestmark = pytest.mark.engines("shm")


def test_it_opens_no_port_and_a_dead_peer_raises_in_ddp(programs):
    source = """
        import os, psutil, pytest, torch
        from torch.distributed import init_process_group
        import hvdbind.torch.distributed
        init_process_group("hvdbind")
        torch.distributed.group.WORLD.get_group_store().add("ranks", 1)
        assert not psutil.Process().net_connections("inet")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        loss = model(torch.ones(2)).sum()
        if torch.distributed.get_rank():
            os._exit(0)
        with pytest.raises(RuntimeError, match="needs rank 1"):
            loss.backward()
        """
    programs.job(2, source)


SPAWNING = """
    import os, socket, sys, torch, torch.distributed as dist
    import hvdbind, hvdbind.torch.distributed

    def train(rank, port):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        for turn, size in enumerate([3, 3, 2]):
            if rank >= size:
                return
            if turn == 0:
                os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
                dist.init_process_group("hvdbind")
            elif turn == 1:
                dist.init_process_group("hvdbind", rank=rank, world_size=size)
            else:
                dist.init_process_group("hvdbind", f"file://{os.getcwd()}/store", None, size, rank)
            dist.all_reduce(own := torch.tensor(rank + 1))
            assert own == size * (size + 1) // 2 and dist.get_rank() == rank
            assert (hvdbind.common.engine_name(), hvdbind.common.local_size()) == ("shm", size)
            dist.destroy_process_group()
        print("trained")

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torch.multiprocessing.start_processes(train, (port,), 3, start_method="fork")
    """


@pytest.mark.parametrize("is_launched", [False, True])
def test_a_program_may_start_its_own_ranks(programs, is_launched):
    ran = programs.job(1, SPAWNING) if is_launched else programs.python(SPAWNING)
    assert ran.stdout.count("trained") == 2


def test_a_rank_that_contradicts_hvd_init_is_refused(programs):
    source = """
        import pytest, torch.distributed as dist, hvdbind.torch as hvd, hvdbind.torch.distributed
        hvd.init()
        with pytest.raises(ValueError, match=r"given rank . of 2, but hvd.init.. has made"):
            dist.init_process_group("hvdbind", rank=1 - hvd.rank(), world_size=2)
        """
    programs.job(2, source)


def test_ours_may_be_a_group_beside_gloo(programs):
    source = """
        import os, torch, torch.distributed as dist, hvdbind.torch.distributed
        rank = int(os.environ["HOROVOD_RANK"])
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", None, 2, rank)
        ours = dist.new_group(backend="hvdbind")
        dist.all_reduce(own := torch.tensor(rank + 1), group=ours)
        assert (own, ours.name(), dist.group.WORLD.name()) == (3, "hvdbind", "gloo")
        """
    programs.job(2, source)


def test_gloo_may_be_a_group_beside_ours_under_torchrun(programs):
    source = """
        import torch, torch.distributed as dist, hvdbind.torch.distributed
        dist.init_process_group("hvdbind")
        gloo = dist.new_group(backend="gloo")
        dist.all_reduce(own := torch.tensor(dist.get_rank() + 1), group=gloo)
        assert (own, gloo.name(), dist.group.WORLD.name()) == (3, "gloo", "hvdbind")
        dist.destroy_process_group()
        """
    programs.run([*TORCHRUN, "--nproc-per-node=2", "--no-python", *programs.script(source)])


def test_as_torch_it_takes_over_and_keeps_the_name_that_was_asked_for(programs):
    source = """
        import torch, torch.distributed as dist, hvdbind.torch.distributed
        from unittest import mock
        card = torch.device("cuda", 0)
        has_a_card = mock.patch.multiple(
            torch.accelerator, current_accelerator=lambda: card, device_count=lambda: 1
        )
        for asked in ["gloo", "nccl", None, "cpu:gloo,cuda:nccl", "hvdbind"]:
            with has_a_card:
                dist.init_process_group(asked, device_id=card if asked else None)
            for group in (dist.group.WORLD, dist.new_group(), dist.new_group(backend="gloo")):
                dist.all_reduce(own := torch.tensor(dist.get_rank() + 1), group=group)
                assert (own, group.name()) == (3, "hvdbind")
            assert dist.get_backend() == (asked or "undefined")
            dist.destroy_process_group()
        """
    programs.job(2, source, HVDBIND_AS_TORCH="1")
