"""Ranks that a program has started by itself, on several hosts."""

from harness.network import ADDRESSES, CABLE

PROGRAM = """
    import sys, torch, torch.distributed as dist, hvdbind.torch as hvd, hvdbind.torch.distributed
    from harness.distributed_calls import compare
    rank = int(sys.argv[1])
    dist.init_process_group("hvdbind", f"tcp://{sys.argv[2]}:29500", rank=rank, world_size=3)
    assert hvd.rank() == rank
    assert (hvd.local_rank(), hvd.local_size()) == [(0, 2), (0, 1), (1, 2)][rank]
    compare("messages_from_any_rank", dist.group.WORLD, dist.new_group(backend="gloo"))
    assert hvd.allreduce(torch.tensor(rank + 1), op=hvd.Sum) == 6
    """


def test_they_meet_at_torchs_store(programs, network):
    program = programs.script(PROGRAM)
    ranks = [
        programs.start(
            [*network.on(host), *program, str(rank), ADDRESSES["alpha"]], GLOO_SOCKET_IFNAME=CABLE
        )
        for rank, host in enumerate(["alpha", "beta", "alpha"])
    ]
    for rank in ranks:
        programs.finish(rank)
